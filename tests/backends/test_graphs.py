"""What captured graphs keep, against a stand-in for the driver. test_gpu.py has the real one."""

import runpy
import sys
from types import SimpleNamespace
from unittest import mock


def test_each_capture_has_one_flag_and_only_a_new_one_releases():
    def capture_info(stream, status, capture, *rest):
        capture._obj.value = stream.value

    cuda = mock.Mock(cuStreamGetCaptureInfo_v2=capture_info)
    with mock.patch.dict(sys.modules, {"cuquant._backends.driver": mock.Mock(CUDA=cuda)}):
        sys.modules.pop("cuquant._backends.graphs", None)
        graphs = runpy.run_module("cuquant._backends.graphs")

    def keep(capture, memory):
        graphs["keep"](SimpleNamespace(ptr=capture), memory)
        return ["".join(memories) for _, memories in graphs["_kept"].values()]

    assert [keep(1, "a"), keep(2, "b"), keep(1, "c")] == [["a"], ["a", "b"], ["ac", "b"]]
    first, _ = (call.args[1]._obj for call in cuda.cuUserObjectCreate.call_args_list)
    first.value = 1  # as the driver does, once that graph is gone
    assert keep(2, "d") == ["ac", "bd"]
    assert keep(3, "e") == ["bd", "e"]
