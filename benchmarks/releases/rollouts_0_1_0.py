"""The rollout loop of release 0.1.0's trainer. It runs against that release's source, so it keeps that API's names."""

from framerepeat_hf.backbone.generation import Decoder


def generate_rollouts(revisor, question, count, suppress_eos):
    viewer, decoder = revisor.open({"video": question.video}), Decoder(revisor.backbone, 1.0, seed=0)
    if suppress_eos:
        decoder.placeholders += decoder.ends - {None}
    with revisor.backbone.frozen():
        return [revisor.review(viewer, question, revisor.skim(viewer, question, decoder)) for _ in range(count)]
