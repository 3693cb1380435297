"""Values in a YAML config file are parsed as on the command line."""

import json

import pytest

from framerepeat_hf.cli.parser import parse_arguments


@pytest.fixture
def parse_config(tmp_path):
    def parse_config(text):
        (tmp_path / "c.yaml").write_text(f"model: m\n{text}\n")
        return parse_arguments(["train", f"--config={tmp_path}/c.yaml"])

    return parse_config


@pytest.mark.parametrize(
    "text", ["0106", "1.10", "no", "On", "1_000", "0x1F", "12:30", "2026-01-06", "1.0e+3", ".inf"]
)
def test_scalars_are_not_implicitly_converted(parse_config, text):
    lines = [f"{name}: {text}" for name in ("output_dir", "run_name", "questions")]
    args = parse_config("\n".join([*lines, f"eval_questions: [{text}]", f"field:\n  answer: {text}"]))
    assert [args.output_dir, *args.questions, *args.eval_questions] == [text] * 3
    assert args.trainer_flags == [f"--run-name={text}"] and args.field == [("answer", text)]


def test_config_parses_numbers_booleans_nulls_and_mappings(parse_config):
    args = parse_config(
        "questions: q\noutput_dir: o\nnum_frames: 010\nlimit:\nskip_missing: Yes\n<<: {overwrite: 'false'}\n"
        "lr_scheduler_kwargs: {min_lr: 1e-6, name: '1', tag: 0106, enabled: true, steps: [1, null]}"
    )
    assert (args.num_frames, args.limit, args.skip_missing, args.overwrite) == (10, None, True, False)
    expected = {"min_lr": 1e-6, "name": "1", "tag": "0106", "enabled": True, "steps": [1, None]}
    assert json.loads(args.trainer_flags[0].partition("=")[2]) == expected


def test_trainer_flag_with_space_is_not_parsed_as_question_file(parse_config):
    args = parse_config("questions: q\noutput_dir: o\nrun_name: my run")
    assert (args.questions, args.trainer_flags) == (["q"], ["--run-name=my run"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: n", "model is set twice.*line 2"),
        ("num_frames: 4\nnum-frames: 8", "line 3: num-frames is set twice"),
        ("cache_dir: ~", "line 2: cache_dir: ~ is ambiguous"),
        ("overwrite: never", "overwrite must be true or false, got 'never'"),
        ("eval_questions: [[a]]", "eval_questions must be a scalar, got a list"),
        ("config: other.yaml", "cannot include another"),
    ],
)
def test_ambiguous_configs_are_rejected(parse_config, text, message):
    with pytest.raises(ValueError, match=message):
        parse_config(text)
