"""The base class of the processors that change attributes. Each series set is edited once."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from otelproc.component import AttributeSet, Batch, CacheKey, Context, Processor, SeriesSet
from otelproc.otlp.signals import SIGNALS
from otelproc.pdata.duplicates import drop_superseded_markers, find_duplicate_rows
from otelproc.pdata.typed_attributes import decode_typed_attributes, encode_string, encode_typed_attributes
from otelproc.processors.actions import Action
from otelproc.slurm.model import JOB_ATTRIBUTES

_ADDED_IDENTITY_KEYS = frozenset(("slurm_node", "uuid"))
"""The added attributes that still distinguish series when the exporter's own attributes are deleted."""

type ExtraAttribute = tuple[str, str] | None


class AttributeSetEditor:
    def __init__(self, actions: Sequence[Action]) -> None:
        self._actions = actions
        self._outputs: defaultdict[ExtraAttribute, WeakKeyDictionary[AttributeSet, AttributeSet]] = (
            defaultdict(WeakKeyDictionary)
        )
        """When one GPU changes its job, the new series set still has the attribute sets of the other GPUs."""

    def get_output(self, attribute_set: AttributeSet, extra_attribute: ExtraAttribute = None) -> AttributeSet:
        """Return the result of the actions on `attribute_set` together with `extra_attribute`."""
        outputs = self._outputs[extra_attribute]
        output = outputs.get(attribute_set)
        if output is None:
            output = outputs[attribute_set] = self._build_output(attribute_set, extra_attribute)
        return output

    def _build_output(self, attribute_set: AttributeSet, extra_attribute: ExtraAttribute) -> AttributeSet:
        field_number = attribute_set.field_number
        attributes = decode_typed_attributes(attribute_set.encoded, field_number)
        job_keys: set[str] = set()
        if attribute_set.identity_attributes is not None:
            identity_keys = decode_typed_attributes(attribute_set.identity_attributes, field_number)
            job_keys = {*JOB_ATTRIBUTES, *attributes}.difference(identity_keys, _ADDED_IDENTITY_KEYS)
        if extra_attribute:
            attributes[extra_attribute[0]] = encode_string(extra_attribute[1])
        for action in self._actions:
            action.apply_to_attributes(attributes, job_keys)

        # The identity is a function of the output, so that series that became equal are exported once.
        pairs = sorted(attributes.items())
        if attribute_set.identity_attributes is None:
            encoded = encode_typed_attributes(pairs, field_number)
            return AttributeSet(encoded, field_number, attribution=attribute_set.attribution)
        if "uuid" in attributes and attributes["uuid"] == attributes.get("UUID"):
            job_keys.add("uuid")  # Outside the identity, the copy can still be dropped for `max_labels`.
        identity = encode_typed_attributes((pair for pair in pairs if pair[0] not in job_keys), field_number)
        added = encode_typed_attributes((pair for pair in pairs if pair[0] in job_keys), field_number)
        return AttributeSet(identity, field_number, identity, attribute_set.attribution, (added,))


class _EditedSeries(NamedTuple):
    series_set: SeriesSet | None
    """None if the input is unchanged. A cached value must not refer to the series set that holds it."""
    duplicate_rows: Sequence[Sequence[int]] = ()
    is_attributed: bool = False


class EditingProcessor(Processor):
    signals = SIGNALS
    forwards_on_error = False  # An unedited batch could disclose an attribute that is deleted or hashed.

    def __init__(self, context: Context) -> None:
        self._context = context
        self._edited_series_key = CacheKey[_EditedSeries]()

    def edit_series_set(self, series_set: SeriesSet) -> SeriesSet | None:
        """Return a series set with the same rows, or None to forward `series_set` itself."""
        raise NotImplementedError

    def process_batch(self, batch: Batch, arrival_ns: int) -> Iterable[Batch]:
        edited = batch.series_set.cache.get(self._edited_series_key)
        if edited is None:
            edited = self._build_edited_series(batch.series_set)
            batch.series_set.cache[self._edited_series_key] = edited
        if edited.series_set is None:
            return [batch]
        output = batch.replace_series_set(edited.series_set)
        if edited.duplicate_rows:
            output = drop_superseded_markers(output, edited.duplicate_rows)
            if dropped_count := len(batch) - len(output):
                self._context.record_dropped_points(dropped_count, "superseded_marker")
        if edited.is_attributed:
            output.unedited_batch = batch.unedited_batch or batch
        return [output]

    def _build_edited_series(self, series_set: SeriesSet) -> _EditedSeries:
        output = self.edit_series_set(series_set)
        if output is None:
            return _EditedSeries(None)
        attribute_sets = set(output.attribute_sets)
        duplicate_rows: Sequence[Sequence[int]] = ()
        encodings = {attribute_set: attribute_set.encoded for attribute_set in attribute_sets}
        if self._context.signal == "metrics" and len(set(encodings.values())) < len(encodings):
            duplicate_rows = find_duplicate_rows(
                (metric.name, metric.extra_attribute, encodings[attribute_set])
                for metric, attribute_set in zip(output.metrics, output.attribute_sets, strict=True)
            )
        is_attributed = any(attribute_set.attribution for attribute_set in attribute_sets)
        return _EditedSeries(output, duplicate_rows, is_attributed)
