"""Detection of checkpoints that a run evaluated under a different strategy than the one that deploys them."""

import re

from ..runs.run_log import Record

DEPLOYED_ACTION = "auto"


def format_deployment_notes(settings: Record) -> list[str]:
    """Return a note for each checkpoint in a results file's `settings` that never ran under `DEPLOYED_ACTION`."""
    notes = []
    for scorer_name, identity in settings.get("scorers", {}).items():
        if not isinstance(identity, dict) or "checkpoint" not in identity:
            continue
        prefixes = (re.split(r"@(?=\w+=)", strategy["spelling"])[0] for strategy in settings["strategies"])
        # The processor's default scorer has the name "".
        pairs = (prefix.partition(":")[::2] for prefix in prefixes if prefix != "none")
        actions = sorted({action for action, name in pairs if name == scorer_name})
        if actions and DEPLOYED_ACTION not in actions:
            strategy = f"{DEPLOYED_ACTION}:{scorer_name}" if scorer_name else DEPLOYED_ACTION
            notes.append(
                f"The checkpoint {scorer_name or identity['name']} ran under {', '.join(actions)}, but "
                f"FrameRepeatProcessor.from_pretrained runs it under {DEPLOYED_ACTION} by default. "
                f"To measure that, evaluate the strategy {strategy}."
            )
    return notes
