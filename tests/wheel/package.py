"""Tests `import axtree`. Usage, from the repository's root and in an environment that has the wheel: package.py"""

import inspect
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import types
import typing
import unittest
import warnings
from pathlib import Path
from unittest import mock

import axtree
from tiny import read_floats, write_lora, write_model

WORDPIECE = Path("tests/data/tokenizers/wordpiece/tokenizer.json")
VOCABULARY = json.loads(WORDPIECE.read_text())["model"]["vocab"]


def has_type(value, annotation):
    """Whether `value` fits `annotation`. A dict must have exactly the keys of its TypedDict."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if typing.is_typeddict(annotation):
        fields = typing.get_type_hints(annotation)
        is_complete = isinstance(value, dict) and value.keys() == fields.keys()
        return is_complete and all(has_type(value[key], field) for key, field in fields.items())
    if origin in (typing.Union, types.UnionType):
        return any(has_type(value, argument) for argument in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin is list:
        return isinstance(value, list) and all(has_type(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(has_type(item, arguments[1]) for item in value.values())
    return annotation is typing.Any or type(value) is annotation


class PackageTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(tempfile.mkdtemp())
        self.addCleanup(shutil.rmtree, self.folder)
        self.output = self.folder / "out"
        config = {"model_type": "llama", "vocab_size": 76, "hidden_size": 2, "intermediate_size": 3}
        config |= {"num_hidden_layers": 2, "num_attention_heads": 1}
        shapes = {"model.embed_tokens.weight": [76, 2]}
        for layer in range(2):
            shapes[f"model.layers.{layer}.mlp.up_proj.weight"] = [3, 2]
            shapes[f"model.layers.{layer}.mlp.down_proj.weight"] = [2, 3]
        self.model = write_model(self.folder / "model", config, shapes)
        shutil.copy(WORDPIECE, self.model)
        warnings.simplefilter("ignore", axtree.AxtreeWarning)

    def call(self, function, *arguments, **options):
        """Calls `function`, and checks that the report has the type that the function declares."""
        report = function(*arguments, **options)
        self.assertTrue(has_type(report, typing.get_type_hints(function)["return"]), report)
        return report

    def up_projection(self, layer):
        return read_floats(self.output / "model.safetensors", f"model.layers.{layer}.mlp.up_proj.weight")

    def test_every_subcommand_has_a_function_and_every_flag_a_keyword(self):
        def help_of(*subcommand):
            return subprocess.check_output([axtree.executable(), *subcommand, "-h"], text=True)

        subcommands = set(re.findall(r"^  ([a-z][a-z-]+)  ", help_of(), re.MULTILINE)) - {"help"}
        self.assertIn("merge-adapter", subcommands)
        for subcommand in subcommands:
            parameters = inspect.signature(getattr(axtree, subcommand.replace("-", "_"))).parameters
            keywords = {name.rstrip("_").replace("_", "-") for name in parameters}
            flags = set(re.findall(r"^  (?:-\w,|   ) --([a-z-]+)", help_of(subcommand), re.MULTILINE))
            self.assertIn("json", flags)
            self.assertLessEqual(flags - {"json", "help", "markdown", "compile-for"}, keywords)

    def test_resize_inspect_and_diff_agree(self):
        changes = {"axis": {"vocab": "+1"}, "multiple_of": {"vocab": 8}, "insert": {"layer": [0]}}
        report = self.call(axtree.resize, self.model, **changes, output=self.output)
        self.assertEqual({axis["name"]: axis["new"] for axis in report["axes"]}, {"vocab": 80, "layer": 3})
        self.assertIn({"name": "vocab", "size": 80}, self.call(axtree.inspect, self.output, draft_map=True)["axes"])
        self.assertIn({"name": "layer", "a": 2, "b": 3}, self.call(axtree.diff, self.model, self.output)["axes"])

    def test_entries_to_keep_can_be_a_string_integers_or_a_list_for_each_layer(self):
        for entries in ["1-2", range(1, 3), {0: [0, 2], 1: [1, 2]}]:
            self.call(axtree.resize, self.model, keep={"mlp": entries}, output=self.output, force=True)
            self.assertEqual(self.up_projection(1), [2, 3, 4, 5])
        self.assertEqual(self.up_projection(0), [0, 1, 4, 5])

    def test_a_label_may_hold_a_comma(self):
        config = {"model_type": "bert", "hidden_size": 3, "id2label": {"0": "no", "1": "yes, very"}}
        model = write_model(self.folder / "classifier", config, {"classifier.weight": [2, 3]})
        self.call(axtree.resize, model, keep_labels=["yes, very"], add_labels=["-a, b"], output=self.output)
        labels = json.loads((self.output / "config.json").read_text())["id2label"]
        self.assertEqual(labels, {"0": "yes, very", "1": "-a, b"})
        self.assertRaises(ValueError, axtree.resize, model, keep_labels=[], add_labels=["c"], dry_run=True)

    def test_tokens_are_passed_exactly(self):
        tokens = ["--force", "<a\tb>", '<"é">', " <spaced>"]
        report = self.call(axtree.add_tokens, self.model, [*tokens, "hello"], special=False, dry_run=True)
        self.assertEqual([token["text"] for token in report["added_tokens"]], tokens)
        self.assertEqual([token["id"] for token in report["added_tokens"]], [76, 77, 78, 79])
        self.assertEqual([token["id"] for token in report["skipped_tokens"]], [VOCABULARY["hello"]])
        report = self.call(axtree.add_tokens, self.model, "<one>", role={"pad": "<pad>"}, dry_run=True)
        self.assertEqual({token["text"] for token in report["added_tokens"]}, {"<one>", "<pad>"})

    def test_a_set_of_tokens_gets_the_same_ids_in_every_run(self):
        tokens = [f"<{letter}>" for letter in "abcdefgh"]
        report = self.call(axtree.add_tokens, self.model, set(tokens), dry_run=True)
        self.assertEqual([token["text"] for token in report["added_tokens"]], tokens)

    def test_a_token_that_is_not_unicode_is_refused(self):
        tokens = ["<a>", b"caf\xe9".decode(errors="surrogateescape")]
        self.assertRaises(UnicodeEncodeError, axtree.add_tokens, self.model, tokens, dry_run=True)

    def test_no_value_is_mistaken_for_another(self):
        self.assertRaises(TypeError, axtree.add_tokens, self.model, role={"pad": None}, dry_run=True)
        self.assertRaises(TypeError, axtree.resize, self.model, keep={"layer": [True, False]}, dry_run=True)
        self.assertRaises(TypeError, axtree.add_tokens, self.model, {"pad_token": "<pad>"}, dry_run=True)
        self.assertRaises(TypeError, axtree.add_tokens, self.model, self.folder / "terms.txt", dry_run=True)
        self.assertRaises(TypeError, axtree.resize, self.model, add_labels="B-X,I-X", dry_run=True)
        self.assertRaises(TypeError, axtree.resize, self.model, axis="vocab=80", dry_run=True)
        self.assertRaises(TypeError, axtree.trim, self.model, texts=[{"text": "cat"}], dry_run=True)
        report = axtree.resize(self.model, axis={"vocab": 80}, output=bytes(self.output), dry_run=True)
        self.assertEqual(report["output"], str(self.output))

    def test_a_corpus_can_be_strings_or_files(self):
        (self.folder / "corpus.txt").write_text("cat\ncat beach\n")
        for corpus in [{"texts": iter(["cat", "cat beach"])}, {"corpus": self.folder / "corpus.txt"}]:
            kept = self.call(axtree.trim, self.model, **corpus, dry_run=True)["kept_ids"]
            self.assertEqual([VOCABULARY[word] in kept for word in ["cat", "beach", "dog"]], [True, True, False])

    def test_merge_adapter_adds_the_product_of_the_factors(self):
        adapter = write_lora(self.folder / "adapter", "model.layers.1.mlp.up_proj", 2, 3)
        self.call(axtree.merge_adapter, self.model, adapter, output=self.output)
        self.assertEqual(self.up_projection(1), [0, 1 + 0, 2, 3 + 1, 4, 5 + 2])

    def test_the_other_reports_have_their_types(self):
        self.assertEqual(self.call(axtree.models, "gpt2")["models"][0]["model_type"], "gpt2")
        self.assertIn("add-tokens", self.call(axtree.completions, "bash")["script"])
        self.assertEqual(self.call(axtree.doctor)["version"], axtree.__version__)

    def test_a_warning_has_its_grade_and_points_at_the_caller(self):
        with self.assertWarns(axtree.AxtreeWarning) as caught:
            report = self.call(axtree.resize, self.model, keep={"layer": [1]}, dry_run=True)
        self.assertEqual((caught.warning.severity, caught.filename), ("ruinous", __file__))
        self.assertIn(report["warnings"][0]["message"], str(caught.warning))

    def test_a_failure_raises_with_its_kind_and_remedy(self):
        self.output.write_text("taken")
        for options, expected in [
            ({"axis": {"vocb": 9}, "dry_run": True}, ("axis", None)),
            ({"axis": {"vocab": 80}}, ("usage", None)),
            ({"axis": {"vocab": 80}, "output": self.output}, ("invalid_argument", "force")),
            ({"axis": {"vocab": 9}, "dry_run": True}, ("invalid_argument", "mend_tokenizer")),
        ]:
            with self.assertRaises(axtree.AxtreeError) as caught:
                axtree.resize(self.model, **options)
            # A process pool sends exceptions as pickles.
            error = pickle.loads(pickle.dumps(caught.exception))
            self.assertEqual((error.kind, error.remedy), expected)

    def test_a_failure_of_xla_raises_with_what_was_found(self):
        absent = str(self.folder / "absent")
        with mock.patch.dict(os.environ, AXTREE_PLUGIN=absent), self.assertRaises(axtree.AxtreeError) as caught:
            axtree.doctor()
        self.assertEqual((caught.exception.kind, caught.exception.report["attempts"][0]["library"]), ("plugin", absent))
        with mock.patch.dict(os.environ, AXTREE_OFFLINE="1", AXTREE_CACHE_DIR=absent):
            self.assertRaisesRegex(axtree.AxtreeError, "AXTREE_OFFLINE", axtree.install, "cpu")
        self.assertRaisesRegex(axtree.AxtreeError, "abacus", axtree.compile_for, "abacus")

    def test_ctrl_c_stops_the_command_and_leaves_nothing(self):
        model = write_model(self.folder / "positions", {"model_type": "gpt2"}, {"wpe.weight": [3, 1]})
        parent = self.folder / "parent"
        parent.mkdir()
        # This takes long, since it copies three rows at a time. The handler is set in case SIGINT is ignored here.
        script = """import axtree, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
axtree.resize(sys.argv[1], axis={"position": 100_000_000}, fill="copy", output=sys.argv[2])"""
        command = [sys.executable, "-c", script, model, parent / "out"]
        with subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True) as python:
            while not any(parent.iterdir()):
                self.assertIsNone(python.poll())
                time.sleep(0.01)
            # A terminal sends Ctrl-C to the whole process group.
            os.killpg(python.pid, signal.SIGINT)
            self.assertIn("KeyboardInterrupt", python.communicate()[1])
        self.assertEqual(list(parent.iterdir()), [])

    def test_the_module_runs_the_command_and_passes_on_its_exit_code(self):
        finished = subprocess.run([sys.executable, "-m", "axtree", "frobnicate"], capture_output=True, check=False)
        self.assertEqual(finished.returncode, 2)
        self.assertIn(b"Usage: axtree", finished.stderr)


if __name__ == "__main__":
    unittest.main()
