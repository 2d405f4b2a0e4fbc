"""The attributes of a module and its functions that hold the rest of a TFLite file."""

DESCRIPTION = "tfl.description"
METADATA = "tfl.metadata"
"""One dictionary for each entry, with its `name` and its `data` as a tensor of bytes."""
MEMORY_PLAN = "OfflineMemoryAllocation"
"""The name of the entry that places each tensor in Micro's arena."""
UNNAMED_METADATA = "tfl.metadata_buffers"
"""The bytes of each entry in the schema's older list, which has no names."""
PACKED_FILES = "tfl.packed_files"
"""The zip archive behind the flatbuffer, with labels and the like, as a tensor of bytes."""
OTHER_FIELDS = "tfl.other_fields"
"""An attribute of a module, function or node with the schema's other non-default fields."""

SUBGRAPH_NAME = "tfl.subgraph_name"
"""An attribute with the name of a subgraph that has none, or the same name as another."""
TENSOR_ORDER = "tfl.tensor_order"
"""A function's attribute with each tensor's index in the file, in the function's own order.

The writer follows it while the number of tensors stays the same.
"""
