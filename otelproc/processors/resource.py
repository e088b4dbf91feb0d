"""Apply actions to the attributes of each resource."""

from opentelemetry.proto.metrics.v1.metrics_pb2 import ResourceMetrics
from pydantic import Field

from otelproc.component import CacheKey, ConfigModel, Context, Resource, SeriesSet
from otelproc.pdata.attributes import decode_attributes
from otelproc.pdata.typed_attributes import decode_typed_attributes, encode_typed_attributes
from otelproc.processors.actions import Action, ActionConfig
from otelproc.processors.series_editor import AttributeSetEditor, EditingProcessor

_ATTRIBUTES_FIELD = 1


class ResourceConfig(ConfigModel):
    attributes: tuple[ActionConfig, ...] = Field(min_length=1)
    """The actions that are applied, in order, to the attributes of each resource."""


class ResourceProcessor(EditingProcessor):
    Config = ResourceConfig

    def __init__(self, config: ResourceConfig, context: Context) -> None:
        super().__init__(context)
        self._actions = list(map(Action, config.attributes))
        self._identity_editor = AttributeSetEditor(())
        self._resource_key = CacheKey[Resource]()

    def edit_series_set(self, series_set: SeriesSet) -> SeriesSet | None:
        resource = series_set.resource.cache.get(self._resource_key)
        if resource is None:
            resource = self._edit_resource(series_set.resource)
            series_set.resource.cache[self._resource_key] = resource
        attribute_sets = series_set.attribute_sets
        if not series_set.resource.attributes.items() <= resource.attributes.items():
            # If the resource no longer identifies the node, `slurm_node` must be in each series' identity.
            outputs = {
                attribute_set: self._identity_editor.get_output(attribute_set)
                for attribute_set in set(attribute_sets)
                if attribute_set.identity_attributes is not None
            }
            attribute_sets = tuple(map(outputs.get, attribute_sets, attribute_sets, strict=True))
        return SeriesSet(resource, series_set.metrics, attribute_sets, series_set.job_independent_cache)

    def _edit_resource(self, resource: Resource) -> Resource:
        message = ResourceMetrics.FromString(resource.encoded)  # All signals have this encoding.
        attributes = decode_typed_attributes(message.resource.SerializeToString(), _ATTRIBUTES_FIELD)
        for action in self._actions:
            action.apply_to_attributes(attributes, set())
        encoded = encode_typed_attributes(attributes.items(), _ATTRIBUTES_FIELD)
        message.resource.ClearField("attributes")
        message.resource.MergeFromString(encoded)
        return Resource(message.SerializeToString(), decode_attributes(encoded, _ATTRIBUTES_FIELD))
