"""Sorting a call's arguments into static and dynamic ones, as `jax.jit` does."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


class Form(NamedTuple):
    """Everything about a call but its dynamic arguments, which are positional, then by name."""

    positional: int
    keywords: tuple[str, ...]  # the dynamic ones, sorted
    statics: tuple[tuple[int | str, type, Hashable], ...]  # typed, because 1 == 1.0 == True

    def dynamic(self) -> list[int | str]:
        static = {key for key, _, _ in self.statics}
        return [*(i for i in range(self.positional) if i not in static), *self.keywords]

    def restore(self, dynamic: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        values = dict(zip(self.dynamic(), dynamic)) | {key: value for key, _, value in self.statics}
        named = {key: value for key, value in values.items() if isinstance(key, str)}
        return [values[i] for i in range(self.positional)], named


class Signature:
    def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
        try:
            parameters = list(inspect.signature(fn).parameters.values())
        except ValueError:  # some built-in callables have none
            parameters = []
        self._names = [each.name for each in parameters if each.kind in _POSITIONAL]
        self.static = self._keys(options["static_argnums"], options["static_argnames"])
        self.donated = self._keys(options["donate_argnums"], options["donate_argnames"])

    def _keys(
        self, numbers: int | Iterable[int] | None, names: str | Iterable[str] | None
    ) -> set[int | str]:
        """If only numbers or only names are given, each stands for the other too."""
        given: list[Any] = [
            [each] if isinstance(each, Integral | str) else each for each in (numbers, names)
        ]
        keys: set[int | str] = {
            key if isinstance(key, str) else int(key)
            for each in given
            if each is not None
            for key in each
        }
        if numbers is None or names is None:
            keys.update(*(pair for pair in enumerate(self._names) if keys.intersection(pair)))
        return keys

    def split(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Form, tuple[Any, ...]]:
        static, count = self.static, len(args)
        statics, dynamic, keywords = [], [], []
        for index, value in enumerate(args):
            if index in static or index - count in static:
                statics.append((index, type(value), value))
            else:
                dynamic.append(value)
        for name in sorted(kwargs):
            if name in static:
                statics.append((name, type(kwargs[name]), kwargs[name]))  # type: ignore[arg-type]
            else:
                dynamic.append(kwargs[name])
                keywords.append(name)
        return Form(count, tuple(keywords), tuple(statics)), tuple(dynamic)

    def names(self, form: Form) -> list[str]:
        known = dict[int | str, str](enumerate(self._names))
        return [s if isinstance(s, str) else known.get(s, f"args/{s}") for s in form.dynamic()]

    def donations(self, form: Form) -> tuple[int, ...]:
        """Which of the dynamic arguments are donated."""
        keys = enumerate(form.dynamic())
        return tuple(i for i, key in keys if key in self.donated)
