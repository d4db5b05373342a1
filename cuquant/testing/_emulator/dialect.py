"""Between NVRTC's ways and the host compiler's: its options, and what the messages of a failed build mean."""

import re
from collections.abc import Iterator, Sequence

_PASSED = {
    "-D": "-D",
    "--define-macro": "-D",
    "-U": "-U",
    "--undefine-macro": "-U",
    "-I": "-I",
    "--include-path": "-I",
}
_IGNORED = re.compile(
    r"--?(std|use_fast_math|fmad|ftz|prec-(div|sqrt)|lineinfo|generate-line-info|G|device-debug|maxrregcount|arch"
    r"|gpu-architecture|restrict|w|disable-warnings|extra-device-vectorization|Xptxas|ptxas-options"
    r"|default-device|device-as-default-execution-space|diag-suppress)(=.*)?"
)
_LACKED = re.compile(
    r"(?:error|failed): the emulator lacks (?P<construct>.*)"
    r"|fatal error: (?P<header>\S+): No such file.*\n.*#\s*include\s*(?:<|.(?:cuda|cupy/|cub/|coop|mma))"
    r"|error: '(?P<member>\w+)' (?:is not a member of|in namespace) "
    r"'(?:(?:cuda::)?std|cuda|cub|thrust|cooperative_groups|cg|nvcuda::wmma)'"
    r"|error: (?:there are no arguments to )?'(?P<name>"
    r"__\w+|atomic[A-Z]\w+|(?:tex|surf)\dD\w*|cu(?:da|rand)[A-Z_]\w+|clock(?:64)?|malloc|free"
    r"|(?:erfc?inv|erfcx|normcdfinv|r?norm(?:[34]d)?|rhypot|remquo|cyl_bessel_i[01]|[jy][01n])f?"
    r")' (?:was not declared|has not been declared|does not name a type|that depend on)"
    r"|(?P<launch><<<.*>>>)"
)


def translated(options: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Those of NVRTC's options that count, as a flag and its value."""
    rest = iter(options)
    for option in rest:
        option = f"{option} {next(rest, '')}" if option in _PASSED else option
        parts = re.fullmatch(r"(-[DUI]|--[\w-]+(?=[= ]))[= ]?(.+)", option.strip(), re.S)
        if parts and (flag := _PASSED.get(parts[1])):
            yield flag, parts[2]
        elif not _IGNORED.fullmatch(option.strip()):
            raise NotImplementedError(f"the emulator lacks the option {option!r}")


def directive(flag: str, value: str) -> str:
    """On the command line, a macro would reach the prelude."""
    name, equals, text = value.partition("=")
    undefine = f"#undef {name.partition('(')[0]}\n" * (flag != "-I")
    return undefine + f"#define {name} {text if equals else 1}\n" * (flag == "-D")


def explained(messages: str) -> Exception:
    if lacked := _LACKED.search(messages):
        what = "launches from a kernel" if lacked["launch"] else lacked[lacked.lastgroup or 0]
        shown = "".join(messages[messages.rfind("\n", 0, lacked.start()) + 1 :].splitlines(True)[:2])
        return NotImplementedError(f"the emulator lacks {what}:\n{shown.rstrip()}")
    return ValueError(f"the source does not compile:\n{messages[:4000].rstrip()}")
