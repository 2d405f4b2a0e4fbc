"""Describing a file's ports in its Model Metadata, from their shapes and the flags."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from prelite.driver import mediapipe
from prelite.driver.options import Options
from prelite.driver.text_inputs import table_rows, takes_ids
from prelite.driver.workspace import Workspace
from prelite.formats.saved_model.tokenizers import PAD, UNKNOWN
from prelite.formats.tflite import model_metadata, tables
from prelite.formats.tflite.model_metadata import Table
from prelite.formats.tflite.packed_files import pack_files, packed_file_names, packed_files
from prelite.formats.word_lists import Tokenizer
from prelite.samples import pictures, sounds
from prelite.samples.fitting import picture_inputs
from prelite.verification.specs import InputSpec
from prelite_passes.errors import PreliteError
from prelite_passes.ir import Module, Value
from prelite_passes.ir.tfl.signatures import EntryPoint, entry_points, main_function
from prelite_passes.ir.types import shape_text
from prelite_passes.pipeline import Remarks
from prelite_passes.quantization.encoding import Encoding
from prelite_passes.quantization.pixels import Normalization

_LABELS, _VOCABULARY = "labels.txt", "vocab.txt"
_PARSER_VERSION = "1.3.0"
"""The oldest version of the metadata format that has all the fields which are written here."""
_SPECIAL_WORDS = {
    PAD: ("", "[PAD]", "<pad>"),
    UNKNOWN: ("[UNK]", "<UNK>", "<unk>", "<OOV>", "<oov>"),
}
"""The names that other tools give to the two special words of the metadata's tokenizer."""


def has_int32_ids(module: Module) -> bool:
    """Whether this file was given a vocabulary, and so takes its ids as int32."""
    types = {str(port.type.dtype) for port in main_function(module).arguments}
    return "int32" in types and _VOCABULARY in packed_file_names(module)


def check_labels(workspace: Workspace) -> None:
    """Refuse labels that fit none of the outputs, as far as the source states their shapes."""
    if labels := workspace.options.labels:
        module = workspace.tflite[1] if workspace.is_tflite else workspace.load()
        entries = entry_points(module) if workspace.is_tflite else module.signatures
        _labelled({k: v for each in entries.values() for k, v in each.outputs.items()}, labels)


def _labelled(outputs: Mapping[str, Value], labels: Sequence[str]) -> dict[str, int]:
    """Map each output that the labels fit to their kind: names along an axis, or of values."""
    ids = [name for name, value in outputs.items() if _holds_ids(value)]
    sizes = {k: v.type.shape[-1] if v.type.shape else None for k, v in outputs.items()}
    scores = {name: size for name, size in sizes.items() if name not in ids}
    fitting = [name for name, size in scores.items() if size == len(labels)]
    if ids and not fitting:
        return dict.fromkeys(ids, model_metadata.VALUE_LABELS)
    if fitting := fitting or [k for k in scores if not sizes[k] and outputs[k].type.shape != ()]:
        return dict.fromkeys(fitting, model_metadata.AXIS_LABELS)
    shapes = ", ".join(f"'{k}' is {shape_text(v.type.shape)}" for k, v in outputs.items())
    raise PreliteError(
        f"the {len(labels)} labels fit no output: {shapes}",
        hint="give one label for each score along an output's last axis",
    )


def _holds_ids(output: Value) -> bool:
    return "int" in str(output.type.dtype) and not output.type.quantization


def add_metadata(
    module: Module,
    workspace: Workspace,
    signatures: Mapping[str, Mapping[str, InputSpec]],
    remarks: Remarks,
) -> None:
    """Describe the first subgraph. A file's own metadata stays, except what a flag replaces."""
    options = workspace.options
    tokenizer = options.vocabulary or workspace.cut_tokenizer
    is_asked_for = options.metadata or (tokenizer and not options.table.has_arena)
    if not (is_asked_for or options.normalization):
        return
    own = model_metadata.model_metadata_of(module)
    # The numbers in a file's own metadata would be wrong once the file normalizes bytes itself.
    if not (is_asked_for or (own and options.io_type == "uint8")):
        return
    main = main_function(module)
    name, entry = next(pair for pair in entry_points(module).items() if pair[1].function is main)
    model = own or {"name": "model"}
    old_files = set(model_metadata.files_named_in(model))
    model["subgraph_metadata"] = model.get("subgraph_metadata") or [{}]
    description = _Description(model["subgraph_metadata"][0], entry, options, remarks)
    specs = {key: spec for key, spec in signatures[name].items() if key in entry.inputs}
    description.add_inputs(specs, tokenizer)
    if options.labels:
        description.add_labels()
    model["min_parser_version"] = max(model.get("min_parser_version", ""), _PARSER_VERSION)
    model_metadata.set_model_metadata(module, model)
    replaced = old_files - set(model_metadata.files_named_in(model))
    kept = {name: data for name, data in packed_files(module).items() if name not in replaced}
    if description.files:
        pack_files(module, kept | description.files)
    if options.is_for_mediapipe:
        for objection in mediapipe.objections(module, entry, description.graph):
            remarks.warn(objection)


@dataclass
class _Description:
    """The metadata of one subgraph, and the files that have been added to it."""

    graph: Table
    entry: EntryPoint
    options: Options
    remarks: Remarks
    files: dict[str, bytes] = field(default_factory=dict)

    def __post_init__(self) -> None:
        entry, function = self.entry, self.entry.function
        self.inputs = self._ports("input", entry.input_positions, len(function.arguments))
        self.outputs = self._ports("output", entry.output_positions, len(function.results))

    def _ports(self, side: str, positions: Mapping[str, int], count: int) -> dict[str, Table]:
        """Return each port's table by name.

        Apps find a table by its position, so each port gets one.
        """
        listed = self.graph.get(key := f"{side}_tensor_metadata", [])
        names = {at: name for name, at in positions.items()}
        if len(listed) != count:
            listed = self.graph[key] = [
                {"name": names.get(at), "content": _content("Feature")} for at in range(count)
            ]
        return {name: listed[at] for name, at in positions.items()}

    def add_inputs(self, specs: Mapping[str, InputSpec], tokenizer: Tokenizer | None) -> None:
        given, rate = self.options.normalization, self.options.sample_rate
        described = []
        for name, spec in specs.items():
            own = given if name in picture_inputs(specs) else None
            if rate and not own and not takes_ids(spec) and (clip := sounds.layout_of(spec)):
                content = _content("Audio", sample_rate=int(rate), channels=clip.channels)
                self.inputs[name]["content"] = content
                described.append("--sample-rate")
            elif own or spec.pixels or (not rate and _looks_like_picture(spec)):
                self._add_picture(name, spec, own)
                described.append("--mean and --std")
        for flag, value in ("--sample-rate", rate), ("--mean and --std", given):
            if value and flag not in described:
                self.remarks.warn(f"the metadata leaves out {flag}, since no input is of that kind")
        if tokenizer:
            self._add_tokenizer(specs, tokenizer)

    def _add_picture(self, name: str, spec: InputSpec, given: Normalization | None) -> None:
        table, port = self.inputs[name], self.entry.inputs[name]
        if not given and model_metadata.unit_of(table, "Normalization"):
            return
        layout = pictures.layout_of(spec)
        spaces = {1: model_metadata.GRAYSCALE, 3: model_metadata.RGB, 4: model_metadata.RGB}
        table["content"] = _content("Image", color_space=layout and spaces[layout.channels])
        # An app must not normalize what the file normalizes itself.
        numbers = Normalization() if spec.pixels else pictures.normalization_for(name, spec, given)
        if not (given or spec.pixels or spec.scale.is_picture or spec.dtype.kind != "f"):
            encoding = Encoding.of_value(port)
            if encoding and encoding.dtype == "uint8":
                numbers = Normalization((encoding.zero_point,), (1 / encoding.scale,))
            self.remarks.warn(
                "the metadata says that the input '{}' takes pixels from {:.3g} to {:.3g}; "
                "give --mean and --std to confirm or change that".format(name, *numbers.range)
            )
        mean, std = (each.tolist() for each in np.broadcast_arrays(numbers.mean, numbers.std))
        _set_unit(table, "Normalization", mean=mean, std=std)
        table.pop("stats", None)

    def _add_tokenizer(self, specs: Mapping[str, InputSpec], tokenizer: Tokenizer) -> None:
        takers = {name: spec for name, spec in specs.items() if takes_ids(spec)}
        roles = _bert_roles(takers) if tokenizer.input is None else {}
        name = tokenizer.input or roles.get("ids") or (min(takers) if len(takers) == 1 else None)
        is_split = name in takers and tokenizer.delimiter is not None
        limit, last = name and table_rows(specs[name]), max(number for _, number in tokenizer.ids)
        if limit and last >= limit:
            raise PreliteError(
                f"the vocabulary has ids up to {last}, and the table that the input '{name}' "
                f"indexes has {limit} rows",
                hint="leave out the words that the model was not trained with",
            )
        if roles:
            file = self._file(_VOCABULARY, model_metadata.VOCABULARY, self._word_pieces(tokenizer))
            options = "BertTokenizer", {"vocab_file": [file]}
            self.graph["input_process_units"] = [{"options": options}]
            for role, key in roles.items():
                self.inputs[key]["name"] = role
        elif name and is_split:
            file = self._file(_VOCABULARY, model_metadata.VOCABULARY, self._words(tokenizer))
            fields = {"delim_regex_pattern": tokenizer.delimiter, "vocab_file": [file]}
            _set_unit(self.inputs[name], "RegexTokenizer", **fields)
            if tokenizer.preparation:
                self.remarks.warn(
                    "the metadata's tokenizer only splits text, so the app has to do first "
                    f"what the model did: {tokenizer.preparation}"
                )
        else:
            lines = [f"{word} {number}" for word, number in tokenizer.ids]
            file = self._file(_VOCABULARY, model_metadata.VOCABULARY, lines)
            others = [each for each in self.graph.get("associated_files", ()) if each != file]
            self.graph["associated_files"] = [file, *others]
            self.remarks.warn(
                "the vocabulary is packed without a tokenizer: the metadata has one for a single "
                "input of words' ids, and one for BERT's ids, mask and segment ids"
            )

    def _words(self, tokenizer: Tokenizer) -> list[str]:
        """Return a line with each word and its id.

        Words with a space are left out, since the tokenizer never finds them.
        """
        ids = dict(reversed(tokenizer.ids))
        for special, names in _SPECIAL_WORDS.items():
            if special not in ids and (name := next((n for n in names if n in ids), None)) in ids:
                ids[special] = ids.pop(name or "")
        if UNKNOWN not in ids:
            self.remarks.warn(f"the vocabulary has no {UNKNOWN} or [UNK], so other words get id 0")
        ordered = sorted(ids, key=ids.__getitem__)
        return [f"{word} {ids[word]}" for word in ordered if word and not {*word} & {*" \r\n"}]

    def _word_pieces(self, tokenizer: Tokenizer) -> list[str]:
        """Return BERT's vocabulary, in which a word's id is the number of its line.

        An empty word gets a placeholder, since apps do not count an empty line.
        """
        words = {number: word for word, number in tokenizer.ids}
        if missing := sorted({"[CLS]", "[SEP]", "[UNK]"} - set(words.values())):
            raise PreliteError(
                f"the model has BERT's inputs, and the vocabulary lacks {', '.join(missing)}",
                hint="give the WordPiece vocabulary that the model was trained with",
            )
        if max(words) >= len(words):
            raise PreliteError(f"the ids of the vocabulary do not run from 0 to {len(words) - 1}")
        if any(word.isascii() and word.istitle() and word.isalpha() for word in words.values()):
            self.remarks.warn("the vocabulary has capitals, and MediaPipe lowers the text's case")
        return [words[number] or f"[empty{number}]" for number in range(len(words))]

    def add_labels(self) -> None:
        # A stream's state has the same name as an input and as an output.
        outputs = {k: v for k, v in self.entry.outputs.items() if k not in self.inputs}
        labelled = _labelled(outputs or self.entry.outputs, labels := self.options.labels)
        if len(labelled) > 1:
            names = ", ".join(f"'{name}'" for name in labelled)
            self.remarks.warn(f"the labels fit several outputs, and each gets them: {names}")
        types = model_metadata.AXIS_LABELS, model_metadata.VALUE_LABELS
        for name, table in self.outputs.items():
            files = table.pop("associated_files", ())
            table["associated_files"] = [each for each in files if each.get("type") not in types]
            if name not in labelled:
                continue
            table["associated_files"].append(self._file(_LABELS, labelled[name], labels))
            shape = self.entry.outputs[name].type.shape or ()
            if len(shape) == 4 and shape[1:3] != (1, 1):  # The output holds a mask for each label.
                table["content"] = _content("Image", color_space=model_metadata.GRAYSCALE)
                table["content"]["range"] = {"min": 1, "max": 2}

    def _file(self, name: str, type: int, lines: Sequence[str]) -> Table:
        self.files[name] = tables.bytes_of("".join(f"{line}\n" for line in lines))
        return {"name": name, "type": type}


def _looks_like_picture(spec: InputSpec) -> bool:
    is_pixels = spec.dtype.kind == "f" or spec.dtype == np.uint8
    return is_pixels and len(spec.known_shape or ()) == 4 and bool(pictures.layout_of(spec))


def _bert_roles(names: Collection[str]) -> dict[str, str]:
    """Map the names that apps expect to BERT's three inputs. For other inputs the map is empty."""

    def role(name: str) -> str:
        is_segments = "type" in name or "segment" in name
        return "mask" if "mask" in name else "segment_ids" if is_segments else "ids"

    roles = {role(name.lower()): name for name in names}
    return roles if len(roles) == len(names) == 3 else {}


def _content(kind: str, **properties: object) -> Table:
    return {"content_properties": (kind, properties)}


def _set_unit(port: Table, kind: str, **options: object) -> None:
    others = [unit for unit in port.get("process_units", ()) if unit.get("options", "?")[0] != kind]
    port["process_units"] = [{"options": (kind, options)}, *others]
