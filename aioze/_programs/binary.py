"""A compiler's output, and what aioze has read from it."""

from dataclasses import dataclass, field
from typing import Literal

from .signature import Parameter, Signature


@dataclass(slots=True)
class Binary:
    """SPIR-V, PTX, source or machine code in the form that the driver takes, and its facts."""

    data: bytes
    spirv: bool = False
    signatures: dict[str, Signature] = field(default_factory=dict)
    constants: dict[int, Parameter] = field(default_factory=dict)
    """The types of its specialization constants, by their ids."""
    prints: bool = False
    """Whether it may print, or fail an assertion."""
    needs_fp64: bool = False
    variables: dict[str, bool] = field(default_factory=dict)
    """Its named globals, and whether kernels may write each."""
    has_globals: bool = False
    """Whether it may have globals, named or not. A second build would have its own copies."""
    shares_state: bool = False
    """Whether its kernels may write a global, named or not, so that launches must take turns."""
    imports: frozenset[str] = frozenset()
    exports: frozenset[str] = frozenset()
    offsets: Literal["always", "on request", "never"] = "always"
    """When its kernels honour a global offset. "on request" takes a build of its own."""
    is_machine_code: bool = False
    """Machine code can be neither linked nor built again."""
