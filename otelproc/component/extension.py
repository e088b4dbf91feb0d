"""Extensions, which hold state that several components share.

A component or an extension declares a dependency as a constructor parameter whose type is an Extension
subclass. The component graph creates the instance on first use and passes it to the constructor. A
parameter of type `Sequence[SomeExtension]` receives every instance that exists at that time.
"""

from enum import Enum, auto
from typing import ClassVar

from otelproc.component.base import Lifecycle


class ExtensionScope(Enum):
    SERVICE = auto()
    """One instance for the service."""
    PIPELINE = auto()
    """One instance for each pipeline."""
    PROCESSOR = auto()
    """One instance for each configured processor of `processor_type`, shared by all its pipelines."""


class Extension(Lifecycle):
    """The base class of extensions.

    The constructor may declare a `context` parameter. If `scope` is PROCESSOR, it may also declare a
    `config` parameter, which receives that processor's config.
    """

    scope: ClassVar[ExtensionScope] = ExtensionScope.SERVICE
    processor_type: ClassVar[str] = ""
