"""The price list: the rates of a GPU, by its type, its job and the start of the run."""

import math
from collections.abc import Mapping
from datetime import date, datetime, time
from itertools import product
from typing import Annotated, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from otelproc.accounting.records import PRICE_FREE, PRICE_MISSING, UsageRates
from otelproc.settings.model import ConfigModel
from otelproc.slurm.model import JobRun

_CONDITION_NAMES = ("account", "qos", "partition", "gpu_type")
"""In descending order of precedence."""


def _convert_date_to_midnight(value: object) -> object:
    """YAML has a type for dates. Otherwise pydantic would read a year, such as 2027, as a Unix time."""
    if isinstance(value, int | float) or (isinstance(value, str) and value.isdecimal()):
        raise ValueError(f"must be a date such as 2027-01-31, got {value!r}")
    return datetime.combine(value, time()) if type(value) is date else value


def _validate_type_prices(prices: float | dict[str, float] | None) -> float | dict[str, float] | None:
    if isinstance(prices, dict) and len({name.casefold() for name in prices}) < len(prices):
        raise ValueError("has two GPU types that differ only in letter case")
    return prices


_Rate = Annotated[float, Field(ge=0, le=1e12)]
_Pue = Annotated[float, Field(ge=1, le=10)]
_Date = Annotated[datetime, BeforeValidator(_convert_date_to_midnight)]


class PriceRule(ConfigModel):
    gpu_type: str | None = None
    """If set, the rule applies only to GPUs of this Slurm type. Letter case is ignored in all conditions."""
    partition: str | None = None
    """If set, the rule applies only to the jobs of this partition."""
    qos: str | None = None
    """If set, the rule applies only to the jobs with this QOS."""
    account: str | None = None
    """If set, the rule applies only to the jobs of this account."""
    since: _Date | None = None
    """If set, the rule applies only to runs that start at or after this local date or time."""
    until: _Date | None = None
    """If set, the rule applies only to runs that start before this local date or time."""
    price_per_gpu_hour: _Rate | None = None
    """The price of one allocated GPU-hour. 0 means that it is free."""
    price_per_kwh: _Rate | None = None
    """The price of one kWh."""
    co2_grams_per_kwh: _Rate | None = None
    """The carbon intensity of the electricity supply, in grams of CO2 per kWh."""
    pue: _Pue | None = None
    """The facility's power usage effectiveness."""

    @model_validator(mode="after")
    def _validate_rule(self) -> Self:
        if self.since and self.until and self.since.timestamp() >= self.until.timestamp():
            raise ValueError(f"since must come before until, got since={self.since} and until={self.until}")
        if not self.list_rates():
            raise ValueError("sets no rate; add price_per_gpu_hour, price_per_kwh, co2_grams_per_kwh or pue")
        return self

    def list_rates(self) -> dict[str, float]:
        return self.model_dump(include=set(UsageRates._fields), exclude_none=True)

    def list_conditions(self) -> tuple[str | None, ...]:
        """Return the value for each of _CONDITION_NAMES, or None if it has no condition."""
        values = (getattr(self, name) for name in _CONDITION_NAMES)
        return tuple(value and value.casefold() for value in values)

    def get_since_seconds(self) -> float:
        return self.since.timestamp() if self.since else 0


class PricingConfig(ConfigModel):
    price_per_gpu_hour: Annotated[_Rate | dict[str, _Rate] | None, AfterValidator(_validate_type_prices)] = (
        None
    )
    """The price of one allocated GPU-hour, as a number or as a map from Slurm's GPU type, in any letter
    case, to a number. 0 means that it is free."""
    price_per_kwh: _Rate = 0
    """The price of one kWh. It applies to the energy that the GPUs consume, multiplied by `pue`."""
    co2_grams_per_kwh: _Rate = 0
    """The carbon intensity of the electricity supply, in grams of CO2 per kWh."""
    pue: _Pue = 1
    """The facility's power usage effectiveness. It multiplies the energy in the cost and in the CO2."""
    currency: Annotated[str, Field(max_length=16)] = ""
    """The currency of all prices, such as EUR. It is shown with each cost."""
    prices: Annotated[tuple[PriceRule, ...], Field(max_length=10_000)] = ()
    """Rules that replace the rates above for some jobs, GPUs or dates. Of the rules that apply, one with an
    account takes precedence, then one with a QOS, a partition, a GPU type, and a later `since`."""

    @model_validator(mode="after")
    def _reject_conflicting_rules(self) -> Self:
        first_indices: dict[object, int] = {}
        for index, rule in enumerate(self.prices):
            for name in rule.list_rates():
                key = (rule.list_conditions(), rule.get_since_seconds(), name)
                if (first_index := first_indices.setdefault(key, index)) != index:
                    raise ValueError(
                        f"prices[{first_index}] and prices[{index}] both set {name} "
                        "for the same conditions and the same `since`"
                    )
        return self


class _DatedRates(NamedTuple):
    since_seconds: float
    until_seconds: float
    rates: Mapping[str, float]


class PriceList:
    def __init__(self, config: PricingConfig) -> None:
        self._currency = config.currency
        prices = config.price_per_gpu_hour
        type_prices = prices.items() if isinstance(prices, dict) else [(None, prices)]
        base_rates = config.model_dump(include={"price_per_kwh", "co2_grams_per_kwh", "pue"})
        # The options outside `prices` come first, so that a rule with the same conditions replaces them.
        rules = [
            PriceRule(**base_rates),
            *(
                PriceRule(gpu_type=gpu_type, price_per_gpu_hour=price)
                for gpu_type, price in type_prices
                if price is not None
            ),
            *config.prices,
        ]
        self._has_gpu_prices = any(rule.price_per_gpu_hour is not None for rule in rules)
        self.has_prices = self._has_gpu_prices or any(rule.price_per_kwh for rule in rules)
        self._rules_by_conditions: dict[tuple[str | None, ...], list[_DatedRates]] = {}
        for rule in sorted(rules, key=PriceRule.get_since_seconds):
            until_seconds = rule.until.timestamp() if rule.until else math.inf
            self._rules_by_conditions.setdefault(rule.list_conditions(), []).append(
                _DatedRates(rule.get_since_seconds(), until_seconds, rule.list_rates())
            )

    def find_rates(self, run: JobRun, gpu_type: str) -> UsageRates:
        """Return the rates that apply at the start of `run`."""
        attributes = run.attributes
        values = (attributes.account, attributes.qos, attributes.partition, gpu_type)
        rates: dict[str, float] = {}
        # The product lists the combinations of conditions in ascending order of precedence.
        for conditions in product(*[(None, value.casefold()) for value in values]):
            for rule in self._rules_by_conditions.get(conditions, ()):
                if rule.since_seconds <= run.start < rule.until_seconds:
                    rates |= rule.rates
        price_status = ""
        if self._has_gpu_prices and "price_per_gpu_hour" not in rates:
            price_status = PRICE_MISSING
        elif self._has_gpu_prices and not (rates["price_per_gpu_hour"] or rates["price_per_kwh"]):
            price_status = PRICE_FREE
        return UsageRates(**rates, currency=self._currency, price_status=price_status)
