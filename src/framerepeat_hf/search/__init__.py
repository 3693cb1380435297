"""Search a collection of videos for the moments that match a text."""

from .ranking import Moment, SearchResults, search_videos

__all__ = ["Moment", "SearchResults", "search_videos"]
