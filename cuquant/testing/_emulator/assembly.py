"""Edits the compiler's x86-64 assembly, where C++ leaves undefined what a GPU defines.

The compiler does not optimize, so each construct has one plain form.
"""

import re

from . import frames

# With no red zone and a register to spare, a call may go between any two instructions.
FLAGS = ["-mno-red-zone", "-ffixed-r11", "-fstack-reuse=none", "-fno-stack-clash-protection"]
FLAGS += "-g", "-gdwarf-4", "-dA"  # which describe each variable, in comments
GAP_BYTES = 1024  # on each side of a __device__ or __constant__ variable
CONSTANT_SECTION = ".constant"
GUARDS = "_ZGV", "__tls_guard"  # the compiler's own thread-local variables, for constructors
SHARED_GAP = "emulator_gap"  # which the linker sorts between the shared variables and the guards
_SHARED_ALIGNMENT = 65536  # which leaves a gap after each shared variable

_CAST = re.compile(
    r"^\tcall\t\*__ubsan_handle_float_cast_overflow@.*|^\tcvtts[sd]2si[lq]?\t.*, (?P<result>%\w+)$", re.M
)
_SHIFT = re.compile(r"^\t(?P<name>s[ah][lr](?P<width>[lq]))\t%cl, (?P<operand>.*)$", re.M)
# An instruction on doubles, or a call of a math function whose name does not end in the f of floats.
_ON_DOUBLES = re.compile(
    r"^\t(?:(?:add|sub|mul|div|u?comi)sd\t.*|call\t\*(?!emulator|mem|printf)(?:[a-z]\w*[^f\W]|erf)@GOTPCREL.*)$",
    re.M,
)
_VARIABLE = re.compile(
    r"^(?P<name>[\w$]+):\n(?:\t\.(?:zero|byte|value|long|quad|string|ascii|base64)\t.*\n)+", re.M
)
_CONSTANT = re.compile(r'^\t\.section\t\.(?:bss|data|rodata)\S*,"aw?R".*', re.M)
_KEEPING, _FLUSHING = 0x1F80, 0x9FC0  # subnormals, as values of the MXCSR register
_OWN_DATA = f"""
	.lcomm .Lcast_number, 8
	.lcomm .Lcast_result, 8
	.section .rodata
.Lkeeping: .long {_KEEPING}
.Lflushing: .long {_FLUSHING}
"""


def as_on_a_gpu(assembly: str, skews: dict[str, int]) -> str:
    code, section, descriptions = assembly.partition("\t.section\t.debug_info")
    code = frames.guarded(code, descriptions)
    code = _SHIFT.sub(_clamped_shift, _with_saturating_casts(code))
    # CuPy compiles with -ftz=true, which spares doubles. A CPU flushes both widths or neither.
    code = _ON_DOUBLES.sub(r"\tldmxcsr .Lkeeping(%rip)\n\g<0>\n\tldmxcsr .Lflushing(%rip)", code)
    code = _CONSTANT.sub(f'\t.section {CONSTANT_SECTION},"aw"', _with_gaps(code, skews))
    return code + _OWN_DATA + section + descriptions


def _with_saturating_casts(code: str) -> str:
    """Before a cast that overflows, the sanitizer calls the runtime, whose answer then replaces the CPU's."""
    number = 0

    def edited(found: re.Match[str]) -> str:
        nonlocal number
        if not found["result"]:
            number += 1
            return f"{found[0]}\n\tmov %rax, .Lcast_result(%rip)\n\tmovl ${number}, .Lcast_number(%rip)"
        return f"""{found[0]}
	cmpl ${number}, .Lcast_number(%rip)
	jne 1f
	mov .Lcast_result(%rip), {found["result"]}
	movl $-1, .Lcast_number(%rip)
1:"""

    return _CAST.sub(edited, code)


def _clamped_shift(found: re.Match[str]) -> str:
    """The CPU takes the count modulo the width. A GPU shifts every bit out."""
    most = 31 if found["width"] == "l" else 63
    far = f"\t{found['name']} ${most}, {found['operand']}\n"
    return f"\tcmpl ${most}, %ecx\n\tjbe 1f\n{far}{far}1:\n{found[0]}"


def _with_gaps(code: str, skews: dict[str, int]) -> str:
    """Round each variable. A shared one also starts as far off a vector's boundary as on a GPU."""
    gap = f"\t.zero {GAP_BYTES}\n"

    def placed(variable: re.Match[str]) -> str:
        if variable["name"].startswith((*GUARDS, SHARED_GAP)):
            return variable[0]
        return f"\t.align {_SHARED_ALIGNMENT}\n\t.fill {skews.get(variable['name'], 0)}\n{variable[0]}"

    def edited(section: str) -> str:
        if re.match(r"\t\.section\t\.(?:bss|data|rodata)", section):
            return _VARIABLE.sub(rf"{gap}\g<0>{gap}", section)
        if re.match(r"\t\.section\t\.t(?:bss|data)", section):
            return _VARIABLE.sub(placed, section)
        return section

    return "".join(map(edited, re.split(r"(?m)^(?=\t\.section\t)", code)))
