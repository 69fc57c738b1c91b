"""Config sections in which a null field is an error, rather than an absent field."""

from typing import Self

from pydantic import ModelWrapValidatorHandler, model_validator

from datastore.spec import Spec


class NonNullSpec(Spec):
    """Rejects null fields, since treating one as absent would disable a check or a limit."""

    @model_validator(mode="wrap")
    @classmethod
    def _reject_null_fields(cls, value: object, parse: ModelWrapValidatorHandler[Self]) -> Self:
        # Null results from an unset template variable, or from deleting a list's last item.
        for name, field_value in value.items() if isinstance(value, dict) else ():
            if field_value is None:
                if all(name != field.alias for field in cls.model_fields.values()):
                    raise ValueError(
                        "has a field that is unknown and blank; is a space missing after ':'?"
                    )
                raise ValueError(f"{name} is blank: give a value, or drop the field")
        return parse(value)
