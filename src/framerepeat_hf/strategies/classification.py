"""Query classification, with a fallback for an unavailable encoder."""

import logging

from ..query.parser import Query
from ..scoring import BaseScorer, ScorerConfig
from ..scoring.query_classifier import QueryType, classify_query
from ..utils.storage import hash_values

logger = logging.getLogger(__name__)

# Hashes of the Hub arguments with which the encoder failed to load. Without a network, each retry is slow.
_failed_downloads: set[str] = set()


def get_query_type(query: Query, scorer: BaseScorer, default_config: ScorerConfig | None) -> QueryType:
    """Classify `query` on the device of `scorer`. Return `MOMENT` if the classifier's encoder cannot be loaded."""
    scorer_config = scorer.scorer_config or default_config or ScorerConfig()
    if (download_key := hash_values(str(scorer_config.hub_kwargs))) not in _failed_downloads:
        try:
            return classify_query(query, scorer_config, scorer.classifier_weights)
        except OSError as error:
            _failed_downloads.add(download_key)
            logger.warning("Frames are added for every question, since the query classifier is unavailable: %s", error)
    return QueryType.MOMENT
