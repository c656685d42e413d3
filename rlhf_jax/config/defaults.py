"""The config's container. It knows which fields were set, so that the others can follow the algorithm."""

from collections.abc import Callable, Iterator, Mapping

from ml_collections import ConfigDict, FieldReference

from rlhf_jax.errors import UserError


class Field(FieldReference):
    """A field whose value is `default()` until something is assigned to it."""

    def __init__(self, default: Callable[[], object], kind: type) -> None:
        super().__init__(None, field_type=kind)
        self.default, self.is_set = default, False
        self.recorded: tuple[object, ...] = ()  # if it holds a value, that was the default when the run began

    def get(self) -> object:
        return super().get() if self.is_set else self.default()

    def set(self, value: object, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.is_set = True

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)  # the base class restores only its own attributes in a copy


class Section(ConfigDict):
    """A ConfigDict that answers an assignment to an unknown field with one line."""

    @classmethod
    def of(cls, fields: Mapping[str, object], explain: Callable[[str], str], prefix: str = "") -> "Section":
        """Converts nested dicts. `explain` gives the error message for an unknown dotted name."""
        section = cls()
        for name, value in fields.items():
            section[name] = cls.of(value, explain, f"{prefix}{name}.") if isinstance(value, dict) else value
        section.__dict__["_naming"] = explain, prefix
        return section

    def __setitem__(self, key: str, value: object) -> None:
        if self.is_locked and key not in self and "_naming" in vars(self):
            explain, prefix = vars(self)["_naming"]
            raise UserError(explain(prefix + key))
        super().__setitem__(key, value)

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self.__dict__.update(state)


def entries(config: ConfigDict, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yields each dotted name with its `Field`, or with its value if it is a plain entry."""
    for key, value in config.items(preserve_field_references=True):
        if isinstance(value, ConfigDict):
            yield from entries(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def unset_fields(config: ConfigDict) -> dict[str, Field]:
    """The fields that still have their defaults, by dotted name."""
    return {name: x for name, x in entries(config) if isinstance(x, Field) and not x.is_set}


def is_set(config: ConfigDict, name: str) -> bool:
    """Whether a recipe or the user has assigned a value to this field."""
    return name not in unset_fields(config)
