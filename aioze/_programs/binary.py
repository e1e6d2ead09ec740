"""What a binary tells about itself."""

from dataclasses import dataclass, field
from typing import Literal

from .signature import Parameter, Signature


@dataclass(slots=True)
class Binary:
    """A program as the driver takes it."""

    data: bytes
    spirv: bool = False
    signatures: dict[str, Signature] = field(default_factory=dict)
    constants: dict[int, Parameter] = field(default_factory=dict)
    prints: bool = False
    """Whether it may print, or fail an assertion."""
    needs_fp64: bool = False
    variables: dict[str, bool] = field(default_factory=dict)
    """Its named globals, and whether kernels may write each."""
    stateful: bool = False
    """Whether it may have globals, named or not, which a second build of it would not share."""
    shares_state: bool = False
    """Whether its kernels may write a global, named or not, so that launches must take turns."""
    imports: frozenset[str] = frozenset()
    exports: frozenset[str] = frozenset()
    offsets: Literal["always", "on request", "never"] = "always"
    """When its kernels heed a global offset."""
    opaque: bool = False
    """Whether it is machine code, which can be neither linked nor built again."""
