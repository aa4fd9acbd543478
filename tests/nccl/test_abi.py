"""Our tables and the host library, against NVIDIA's nccl.h. The compiler is the judge."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest

from stateless_pg import NCCLLibrary, host_library_path
from stateless_pg._nccl import abi
from stateless_pg._nccl.library import binding_of
from tests.nccl.wheel import HEADER

CSRC = Path(__file__).parents[2] / "csrc"

# All that NVIDIA's libnccl 2.29.7 exports, but for the same names with a "p" in front.
WORKING = """
GetVersion GetErrorString GetLastError GetUniqueId CommInitRank CommInitRankConfig CommInitAll
CommInitRankScalable CommFinalize CommDestroy CommAbort CommGetAsyncError CommCount CommUserRank
CommCuDevice CommSplit AllReduce Broadcast Bcast Reduce AllGather ReduceScatter AlltoAll Gather
Scatter Send Recv GroupStart GroupEnd CommRegister CommDeregister CommWindowRegister
CommWindowDeregister WinGetUserPtr MemAlloc MemFree RedOpCreatePreMulSum RedOpDestroy CommSuspend
CommResume CommMemStats ResetDebugInit ResetDebugInitInternal TeamWorld TeamLsa TeamRail
TeamRankToWorld TeamRankToLsa LLA2ACalcSlots
"""
UNSUPPORTED = """
CommRevoke CommShrink CommGrow CommGetUniqueId GroupSimulateEnd PutSignal Signal WaitSignal
CommQueryProperties DevCommCreate DevCommDestroy GetLsaDevicePointer GetLsaMultimemDevicePointer
GetMultimemDevicePointer GetPeerDevicePointer GinBarrierCreateRequirement GinOutboxCreateRequirement
GinInboxA2ACreateRequirement LLA2ACreateRequirement LsaBarrierCreateRequirement
"""

# Prints a function's types as the calling convention sees them: "i4(p,u8,s128)".
SHAPES = """
#include <cstddef>
#include <iostream>
#include <string>
#include <type_traits>
template <class T> std::string shape() {
  if constexpr (std::is_void_v<T>) return "v";
  else if (std::is_pointer_v<T>) return "p";
  else return (std::is_class_v<T> ? "s" : "i") + std::to_string(sizeof(T));
}
template <class R, class... A> std::string shape_of(R (*)(A...)) {
  return shape<R>() + "(" + (std::string() + ... + (shape<A>() + ",")) + ")";
}
"""


def evaluate(folder, header, expressions):
    for name in ("cuda_runtime.h", "cuda_fp16.h"):
        stand_in = "#include <stddef.h>\ntypedef void* cudaStream_t; typedef void* cudaEvent_t;"
        (folder / name).write_text(stand_in)
    lines = "".join(f'std::cout << ({each}) << "\\n";' for each in expressions)
    source = f'#define NCCL_OS_LINUX\n#include "{header}"\n{SHAPES}\nint main() {{ {lines} }}'
    program = folder / "program"
    command = ["c++", "-std=c++17", f"-I{folder}", f"-I{CSRC}", "-xc++", "-", "-o", program]
    subprocess.run(command, input=source, text=True, check=True, timeout=100)
    printed = subprocess.check_output([program], text=True, timeout=10).splitlines()
    return dict(zip(expressions, printed, strict=True))


def signature_of(name):
    return f"shape_of(static_cast<decltype(&{name})>(nullptr))"


def shape(kind):
    if kind in (ctypes.c_void_p, ctypes.c_char_p) or issubclass(kind, ctypes._Pointer):
        return "p"
    return ("s" if issubclass(kind, ctypes.Structure) else "i") + str(ctypes.sizeof(kind))


def bound(table):
    return {
        signature_of(name): f"{shape(s.result)}({''.join(shape(a) + ',' for a in s.arguments)})"
        for name, s in table.items()
    }


def constants():
    values = {f"nccl{m.name}": m.value for e in (abi.Result, abi.DataType, abi.RedOp) for m in e}
    values["sizeof(ncclUniqueId)"] = ctypes.sizeof(abi.UniqueId)
    for name, _ in abi.Config._fields_[:4]:
        values[f"offsetof(ncclConfig_t, {name})"] = getattr(abi.Config, name).offset
    return {expression: str(value) for expression, value in values.items()}


@pytest.fixture(scope="module")
def exports():
    listing = subprocess.check_output(
        ["nm", "-D", "--defined-only", host_library_path()], text=True
    )
    return {line.split()[-1].partition("@")[0] for line in listing.splitlines()}


def test_the_binding_matches_the_header(tmp_path):
    declared = HEADER.read_text()
    table = {name: s for name, s in abi.SIGNATURES.items() if name in declared or not s.since}
    expected = bound(table) | constants()
    for name, _ in abi.Config._fields_:
        field = getattr(abi.Config, name)
        expected[f"offsetof(ncclConfig_t, {name})"] = str(field.offset)
        expected[f"sizeof(ncclConfig_t::{name})"] = str(field.size)
    for name in ("SUSPEND_MEM", "WIN_COLL_SYMMETRIC", "API_MAGIC", "CONFIG_UNDEF_INT"):
        if f"NCCL_{name}" in declared:
            expected[f"NCCL_{name}"] = str(getattr(abi, name))
    assert evaluate(tmp_path, HEADER, expected) == expected
    assert ctypes.sizeof(abi.Config) == abi.Config.new(False).size == 48


def test_the_host_library_exports_nccls_names_and_its_extensions_alone(exports):
    names = (WORKING + UNSUPPORTED).split()
    nccls = {prefix + name for prefix in ("nccl", "pnccl") for name in names}
    assert exports == nccls | abi.EXTENSIONS.keys()


def test_what_the_host_library_cannot_do_is_an_invalid_usage_that_names_the_call():
    library = NCCLLibrary(host_library_path())
    for name in UNSUPPORTED.split():
        for prefix in ("nccl", "pnccl"):
            assert binding_of(library).dll[prefix + name](*[None] * 11) == abi.Result.InvalidUsage
            assert binding_of(library).last_error(None).startswith(f"nccl{name}: the host library")


def test_the_host_librarys_declarations_match_the_header(tmp_path, exports):
    (ours,) = [path for path in CSRC.rglob("*.h") if "ncclCommInitRank(" in path.read_text()]
    names = sorted(exports & set(re.findall(r"\bnccl\w+(?=\()", HEADER.read_text())))
    assert len(names) >= 49
    questions = [*map(signature_of, names), *constants()]
    expected = evaluate(tmp_path, HEADER, questions) | bound(abi.EXTENSIONS)
    assert evaluate(tmp_path, ours, expected) == expected
