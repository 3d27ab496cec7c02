"""Whose request is being served. Routing asks, so that no route and no user's method can forget."""

from contextvars import ContextVar
from dataclasses import dataclass

TEST_HEADER = "X-Okazu-Test"


@dataclass(frozen=True)
class Caller:
    key: str = ""
    """A named key's name, or the position of one in OKAZU_API_KEY."""
    names: frozenset[str] | None = None
    """What a limited key may use."""
    is_test: bool = False
    """Its requests are not captured, and count in no canary's report."""

    def may_use(self, model: str, adapter: str | None) -> bool:
        """A model's name does not bring its adapters along."""
        own = {adapter, f"{model}:{adapter}"} if adapter else {model}
        return self.names is None or not self.names.isdisjoint(own)

    def may_see(self, key: str, model: str, adapter: str) -> bool:
        """Whether it may see that key's counts."""
        return self.names is None or (key == self.key and self.may_use(model, adapter))


CALLER = ContextVar("okazu_caller", default=Caller())  # noqa: B039
