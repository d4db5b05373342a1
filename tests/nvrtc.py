"""Compiles with whichever NVRTC the installed CuPy uses. No GPU is needed."""


def compile_source(code, options):
    """PTX for a compute_* architecture, else a cubin. A warning is an error."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(code, "kernel.cu", [], [])
    try:
        try:
            nvrtc.compileProgram(program, options)
        finally:
            log = nvrtc.getProgramLog(program).strip("\0 \n")
            assert not log, log
        return nvrtc.getPTX(program) if "-arch=compute" in " ".join(options) else nvrtc.getCUBIN(program)
    finally:
        nvrtc.destroyProgram(program)
