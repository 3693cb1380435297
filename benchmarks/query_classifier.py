"""Train and evaluate the query classifier. model_cards/query-classifier/README.md describes the data.

python benchmarks/query_classifier.py train videomme.json lvb_val.json lvbench.jsonl nextqa_val.csv
python benchmarks/query_classifier.py evaluate MLVU/data/2_needle.json MLVU/data/7_topic_reasoning.json
"""

import argparse
import json
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save
from torch.nn.functional import cross_entropy, dropout, linear, normalize

from framerepeat_hf import load_questions
from framerepeat_hf.evaluation.tables import format_markdown_table
from framerepeat_hf.query.parser import Query
from framerepeat_hf.scoring import ScorerConfig, SiglipScorer
from framerepeat_hf.scoring.query_classifier import (
    WEIGHTS_PATH,
    QueryType,
    build_network_inputs,
    classify_features,
    classify_query,
    get_encoder_input,
)
from framerepeat_hf.strategies.conversation import build_query
from framerepeat_hf.utils.caches import DiskCache, FeatureCache, Tensors
from framerepeat_hf.utils.onednn import use_onednn_linear
from framerepeat_hf.utils.progress import create_progress_bar
from framerepeat_hf.utils.storage import hash_values, write_atomically

CARD_DIRECTORY = Path(__file__).parents[1] / "model_cards" / "query-classifier"
ENCODER_BATCH_SIZE = 8
COMPONENT_COUNT = 384
LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.1
DROPOUT = 0.4


@dataclass(frozen=True)
class NetworkConfig:
    hidden_size: int
    epoch_count: int
    batch_size: int
    label_smoothing: float
    # Added to each eigenvalue before whitening, as a fraction of their mean. It bounds the gain on rounding errors.
    shrinkage: float


NETWORK_CONFIGS = {
    "tokens": NetworkConfig(hidden_size=192, epoch_count=6, batch_size=32, label_smoothing=0.05, shrinkage=0.1),
    "pooled": NetworkConfig(hidden_size=256, epoch_count=15, batch_size=128, label_smoothing=0.1, shrinkage=1.0),
}


@dataclass(frozen=True)
class Example:
    query: Query
    group: str
    label: QueryType | None = None


def read_jsonl(file_name: str) -> list[dict]:
    return [json.loads(line) for line in (CARD_DIRECTORY / file_name).read_text(encoding="utf-8").splitlines()]


def load_requests(file_name: str) -> list[Example]:
    return [
        Example(
            Query.parse(row["text"]),
            "Requests, English" if row["language"] == "en" else "Requests, other languages",
            QueryType(row["label"]),
        )
        for row in read_jsonl(file_name)
    ]


def load_labeled_questions(paths: list[str]) -> list[Example]:
    """Return the questions of `paths` whose ids benchmark_labels.jsonl lists."""
    questions = {(question.benchmark, question.id): question for path in paths for question in load_questions(path)}
    examples = []
    for row in read_jsonl("benchmark_labels.jsonl"):
        for question_id in row["ids"]:
            if (question := questions.get((row["benchmark"], question_id))) is None:
                raise SystemExit(f"{row['benchmark']} question id={question_id!r} was not found in files={paths}.")
            examples.append(Example(build_query(question), "Benchmark questions", QueryType(row["label"])))
    return examples


def encode_examples(examples: list[Example], scorer_config: ScorerConfig) -> list[Tensors]:
    """Compute `Encoder.encode_text` in batches, and store the results under its keys in `scorer_config.disk`."""
    encoder = SiglipScorer(scorer_config=scorer_config).encoder
    texts = [get_encoder_input(example.query) for example in examples]

    @torch.no_grad()
    def encode_batch(indices: list[int]) -> list[Tensors]:
        encoder.load_weights()
        model = encoder.text_model
        max_length = model.config.max_position_embeddings
        batch = encoder.tokenizer(
            [texts[index] for index in indices],
            max_length=max_length,
            truncation=True,
            padding="max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        with use_onednn_linear(model.head.weight):
            output = model(input_ids=batch["input_ids"])
            batch_tokens = model.head(output.last_hidden_state)
        features = []
        for row_index, mask in enumerate(batch["attention_mask"].bool()):
            tokens, pooled = batch_tokens[row_index, mask], output.pooler_output[row_index]
            if mask.all():  # The text may be truncated, and encode_text splits it into chunks.
                tokens, pooled = encoder.encode_text(texts[indices[row_index]])
            features.append({"tokens": tokens, "pooled": pooled})
        return features

    cache_keys, namespace = list(map(hash_values, texts)), f"text-{encoder.fingerprint}"
    return FeatureCache(0).get_or_compute(cache_keys, encode_batch, ENCODER_BATCH_SIZE, scorer_config.disk, namespace)


def compute_whitening(features: torch.Tensor, shrinkage: float) -> torch.Tensor:
    """Return the projection of `features` onto their leading principal components, scaled to similar variances."""
    eigenvalues, eigenvectors = torch.linalg.eigh(features.T.cov())
    scales = (eigenvalues + shrinkage * eigenvalues.mean()).rsqrt()
    return (eigenvectors * scales).T[-COMPONENT_COUNT:].contiguous()


def train_network(sequences: list[torch.Tensor], targets: torch.Tensor, config: NetworkConfig) -> Tensors:
    """Train one network of the head on `sequences`, each with shape `(length, 768)`."""
    torch.manual_seed(0)
    lengths, features = torch.tensor([len(sequence) for sequence in sequences]), torch.cat(sequences)
    whitening = compute_whitening(features, config.shrinkage)
    whitening_bias = -whitening @ features.mean(0)
    input_scale = COMPONENT_COUNT**0.5  # Gives unit variance. It is folded into the returned weights.
    inputs = (input_scale * normalize(linear(features, whitening, whitening_bias))).split(lengths.tolist())

    hidden_layer = torch.nn.Linear(COMPONENT_COUNT, config.hidden_size)
    torch.nn.init.normal_(hidden_layer.weight, std=0.007)
    output_layer = torch.nn.Linear(config.hidden_size, len(QueryType))
    parameters = [*hidden_layer.parameters(), *output_layer.parameters()]
    optimizer = torch.optim.AdamW(parameters, weight_decay=WEIGHT_DECAY, fused=True)
    permutations = [torch.randperm(len(targets)) for _ in range(config.epoch_count)]
    batches = [batch for permutation in permutations for batch in permutation.split(config.batch_size)]
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=len(batches))
    with create_progress_bar("Training", len(batches), "step") as progress:
        for batch in batches:
            activations = hidden_layer(torch.cat([inputs[index] for index in batch.tolist()]))
            hidden = torch.segment_reduce(activations, "max", lengths=lengths[batch]).relu()
            logits = output_layer(dropout(hidden, DROPOUT))
            optimizer.zero_grad()
            cross_entropy(logits, targets[batch], label_smoothing=config.label_smoothing).backward()
            optimizer.step()
            scheduler.step()
            progress.update()
    return {
        "whitening.weight": whitening,
        "whitening.bias": whitening_bias,
        "hidden.weight": hidden_layer.weight.detach() * input_scale,
        "hidden.bias": hidden_layer.bias.detach(),
        "output.weight": output_layer.weight.detach(),
        "output.bias": output_layer.bias.detach(),
    }


def train_head(features: list[Tensors], labels: list[QueryType]) -> Tensors:
    """Return weights for `classify_features`. The networks are trained independently."""
    targets = torch.tensor([list(QueryType).index(label) for label in labels])
    inputs = [build_network_inputs(feature["tokens"], feature["pooled"]) for feature in features]
    weights = {}
    for network_name, config in NETWORK_CONFIGS.items():
        network_weights = train_network([example[network_name] for example in inputs], targets, config)
        weights |= {f"{network_name}.{name}": tensor for name, tensor in network_weights.items()}
    return weights


def cross_validate(features: list[Tensors], labels: list[QueryType], fold_count: int) -> list[QueryType]:
    """Return each example's prediction by a head that was trained on the other folds."""
    folds = (torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)) % fold_count).tolist()
    fold_weights = []
    for fold in range(fold_count):
        indices = [index for index, example_fold in enumerate(folds) if example_fold != fold]
        fold_weights.append(train_head([features[index] for index in indices], [labels[index] for index in indices]))
    return [
        classify_features(fold_weights[fold], feature["tokens"], feature["pooled"])
        for fold, feature in zip(folds, features, strict=True)
    ]


def print_results(examples: list[Example], predictions: list[QueryType]) -> None:
    """Print each group's accuracy if it has labels, and the distribution of its predictions."""
    groups = defaultdict(list)
    for example, prediction in zip(examples, predictions, strict=True):
        groups[example.group].append((example.label, prediction))
        if example.label:
            groups[f"{example.group}: {example.label}"].append((example.label, prediction))
    rows = []
    for group, pairs in sorted(groups.items()):
        counts = Counter(prediction for _, prediction in pairs)
        correct_count = sum(label == prediction for label, prediction in pairs)
        accuracy = f"{correct_count / len(pairs):.1%}" if pairs[0][0] else ""
        shares = [f"{counts[query_type] / len(pairs):.1%}" for query_type in QueryType]
        rows.append([group, str(len(pairs)), accuracy, *shares])
    print(format_markdown_table(["Group", "Queries", "Accuracy", *QueryType], rows))


def run_training(paths: list[str], scorer_config: ScorerConfig, fold_count: int) -> None:
    examples = load_labeled_questions(paths) + load_requests("train_requests.jsonl")
    features, labels = encode_examples(examples, scorer_config), [example.label for example in examples]
    if fold_count:
        print_results(examples, cross_validate(features, labels, fold_count))
    weights = train_head(features, labels)
    with write_atomically(WEIGHTS_PATH) as temporary_path:
        temporary_path.write_bytes(save(weights))
    print(f"Wrote {WEIGHTS_PATH}, trained on {len(examples)} examples.")


def run_evaluation(paths: list[str], scorer_config: ScorerConfig) -> None:
    examples = load_requests("test_requests.jsonl")
    for question in (question for path in paths for question in load_questions(path)):
        groups = [group for values in question.groups.values() for group in values] or ["all"]
        examples += [Example(build_query(question), f"{question.benchmark} {group}") for group in groups]
    encode_examples(examples, scorer_config)
    print_results(examples, [classify_query(example.query, scorer_config) for example in examples])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cache-dir", default="runs/query-classifier", help="text features (default: %(default)s)")
    commands = parser.add_subparsers(dest="command", required=True)
    train_parser = commands.add_parser("train", help="cross-validate, then overwrite the packaged weights")
    train_parser.add_argument("files", nargs="+", help="Video-MME, LongVideoBench, LVBench and NExT-QA questions")
    train_parser.add_argument("--folds", type=int, default=5, choices=[0, *range(2, 11)], help="0 skips validation")
    evaluate_parser = commands.add_parser("evaluate", help="classify the held-out requests and any question files")
    evaluate_parser.add_argument("files", nargs="*")
    args = parser.parse_args()
    scorer_config = ScorerConfig(device="cpu", dtype="float32", disk=DiskCache(args.cache_dir), caches_texts=True)
    if args.command == "train":
        run_training(args.files, scorer_config, args.folds)
    else:
        run_evaluation(args.files, scorer_config)


if __name__ == "__main__":
    main()
