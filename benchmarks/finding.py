"""Measure how often a scorer's top frame lies in the annotated clip. No VLM runs.

python benchmarks/finding.py SUITE/test-moment-16.jsonl [MORE.jsonl] --scorers siglip pretrained [--limit N]

For the unedited-video suite, `--sentences` uses the correct option as the query. Files are sampled at up to 1 fps.
The first scorer on the first file is the baseline of the paired differences, so the files must share their questions.
"""

import argparse
from pathlib import Path

from framerepeat_hf import load_questions
from framerepeat_hf.answers.intervals import contains_time
from framerepeat_hf.data.questions import group_questions_by_video
from framerepeat_hf.evaluation.tables import create_interval_formatter, format_markdown_table
from framerepeat_hf.query.option_lists import LETTERS
from framerepeat_hf.query.parser import Query
from framerepeat_hf.scoring import ScorerConfig, load_scorer
from framerepeat_hf.scoring.base import score_frames
from framerepeat_hf.scoring.candidates import CandidateFrames
from framerepeat_hf.strategies.conversation import build_query
from framerepeat_hf.utils.caches import DiskCache
from framerepeat_hf.utils.statistics import compute_paired_difference
from framerepeat_hf.video import open_video, sample_uniform_indices


def iterate_hits(scorer, questions, uses_sentences):
    """Yield, for each question, whether the top-scoring frame lies in its span, and its video's index as a string."""
    for video_index, group in enumerate(group_questions_by_video(questions)):
        source = open_video(group[0].video)
        span = range(len(source.times))
        count = min(len(span), round(source.duration)) if source.fingerprint else len(span)
        candidates = CandidateFrames(source, sample_uniform_indices(source, span, count), source.size, span, True)
        for question in group:
            if uses_sentences:
                query = Query(question.options[LETTERS.index(question.answer)])
            else:
                query = build_query(question)
            timestamp = candidates.timestamps[int(score_frames(scorer, candidates, query).argmax())]
            yield contains_time(question.spans, timestamp), str(video_index)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--scorers", nargs="+", default=["siglip"])
    parser.add_argument("--limit", type=int)
    parser.add_argument("--sentences", action="store_true")
    args = parser.parse_args()
    config = ScorerConfig(disk=DiskCache(args.files[0].parent / "cache"), caches_texts=True)
    rows, baseline_hits = [], None
    for path in args.files:
        questions = load_questions(path)[: args.limit]
        for name in args.scorers:
            hits, videos = zip(*iterate_hits(load_scorer(name, config), questions, args.sentences), strict=True)
            baseline_hits = baseline_hits or hits
            differences = [hit - baseline_hit for hit, baseline_hit in zip(hits, baseline_hits, strict=True)]
            interval = create_interval_formatter(100, 1)(compute_paired_difference(differences, videos))
            rows.append([path.stem, name, str(len(hits)), f"{100 * sum(hits) / len(hits):.1f}", interval])
    print(format_markdown_table(["Questions", "Scorer", "Count", "Best frame in the clip", "Difference"], rows))


if __name__ == "__main__":
    main()
