"""The base of every pydantic model."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return type(self)(**{**dict(self), **changes})

    def __setstate__(self, state: dict[Any, Any]) -> None:
        """A pickle of an earlier release lacks the fields that came later."""
        stored = state["__dict__"]
        fields = {name: stored.get(name, each.default) for name, each in type(self).model_fields.items()}
        super().__setstate__(state | {"__dict__": fields})
