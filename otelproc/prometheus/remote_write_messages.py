"""The message classes of remote write 1.0 and 2.0. The encoder bypasses them for plain samples."""

from otelproc.pdata.protobuf import build_message_classes

_MESSAGE_CLASSES = build_message_classes(
    "prometheus",
    {
        # Samples and histograms are equal in both versions. As bytes, they keep their fields that are 0.
        "WriteRequest": ["repeated TimeSeries timeseries 1"],
        "TimeSeries": [
            "repeated Label labels 1",
            "repeated bytes samples 2",
            "repeated Exemplar exemplars 3",
            "repeated bytes histograms 4",
        ],
        "Request2": ["repeated string symbols 4", "repeated TimeSeries2 timeseries 5"],
        "TimeSeries2": [
            "repeated uint32 labels_refs 1",
            "repeated bytes samples 2",
            "repeated bytes histograms 3",
            "repeated Exemplar2 exemplars 4",
            "Metadata metadata 5",
        ],
        "Metadata": ["uint32 type 1", "uint32 help_ref 3", "uint32 unit_ref 4"],
        "Exemplar2": ["repeated uint32 labels_refs 1", "double value 2", "int64 timestamp 3"],
        "Label": ["string name 1", "string value 2"],
        "Sample": ["double value 1", "int64 timestamp 2"],
        "Exemplar": ["repeated Label labels 1", "double value 2", "int64 timestamp 3"],
        "Span": ["sint32 offset 1", "uint32 length 2"],
        "Histogram": [
            "uint64 count_int 1",
            "double sum 3",
            "sint32 schema 4",
            "double zero_threshold 5",
            "uint64 zero_count_int 6",
            "repeated Span negative_spans 8",
            "repeated sint64 negative_deltas 9",
            "repeated Span positive_spans 11",
            "repeated sint64 positive_deltas 12",
            "int64 timestamp 15",
        ],
    },
)
WriteRequest = _MESSAGE_CLASSES["WriteRequest"]
TimeSeries = _MESSAGE_CLASSES["TimeSeries"]
Exemplar = _MESSAGE_CLASSES["Exemplar"]
Histogram = _MESSAGE_CLASSES["Histogram"]
Sample = _MESSAGE_CLASSES["Sample"]
Request2 = _MESSAGE_CLASSES["Request2"]
TimeSeries2 = _MESSAGE_CLASSES["TimeSeries2"]
