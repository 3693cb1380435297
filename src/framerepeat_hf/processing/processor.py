"""A subclass of any supported processor that adds the frames that are relevant to a question."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import torch
from transformers import AutoProcessor, ProcessorMixin

from ..models import ModelAdapter, get_model_adapter
from ..models.base_processor import get_base_class, unwrap_processor
from ..models.messages import Conversation, parse_conversations
from ..plan import Plan
from ..scoring import BaseScorer, ScorerConfig, ScorerLike
from ..scoring.modeling import HUB_ARGUMENTS
from ..scoring.registry import ScorerRegistry
from ..strategies import ProcessorConfig, Strategy
from ..utils.compat import is_called_by_trl_tokenization
from ..utils.storage import write_directory_atomically
from ..utils.validation import drop_none_values, find_closest_match, validate_names
from ..video import Video
from ..video.sampling_config import SamplingArguments, SamplingConfig
from . import config, vision_info
from .arguments import bind_positional_arguments, flatten_videos, get_base_argument_names, remove_sampling_kwargs
from .config import WRAPPER_ARGUMENTS, ProcessorArguments
from .inputs import PlannedInputs
from .planner import VideoPlanner
from .serialization import SETTINGS_FILE, load_settings, save_settings
from .templating import process_conversations, process_prompts

if TYPE_CHECKING:
    from transformers import ProcessorMixin as _BaseProcessor
else:
    _BaseProcessor = object  # `_create_subclass` adds the base class at run time.


class FrameRepeatProcessor(_BaseProcessor):
    """A video model's processor that scores frames against the question and adds the highest-scoring ones.

    Create one with `from_pretrained` or `wrap`. It is also an instance of the base processor's class.
    """

    settings: ProcessorConfig
    scorers: ScorerRegistry
    max_position_embeddings: int | None  # From the model's config, if one was found.

    @classmethod
    def wrap(
        cls, processor: ProcessorMixin, scorer: ScorerLike | None = None, **settings: Unpack[ProcessorArguments]
    ) -> "FrameRepeatProcessor":
        """Return a `FrameRepeatProcessor` for `processor`, which is not modified.

        If `processor` is already wrapped, its scorer and settings are the defaults.

        Args:
            processor: the base processor of a chat model that accepts videos.
            scorer: "pretrained" (the default), "siglip", "clip", "probe", "random", "bottom", a checkpoint's Hub id
                or directory, a `FrameRepeatScorer`, or a function `(video, question) -> one score per frame`.
            strategy: "auto" (the default), "none", "focus", "repeat" or another strategy. If omitted, `num_repeats`,
                `repeat_unit` and `min_gap` imply "repeat", and `num_candidates` "select-repeat", scored by "clip".
            num_frames: the frame budget for a file without sampling arguments.
            num_repeats: the number of added or repeated frames. The default depends on the strategy.
            repeat_unit: "frame", as in the paper, or "pair" to repeat the frame pairs that Qwen encodes together.
            num_candidates: the number of frames of a file to score and select from.
            min_gap: prefer repeats that are more than this many frames apart.
            keyframes: whether to sample files at nearby keyframes.
            context_length: the token count that inputs are fitted to and must not exceed. Overrides the model's.
            scorer_device: the device of the scorer's model. Defaults to the accelerator, if there is one.
            scorer_dtype: the dtype of the scorer's model, or "auto" for the fastest on its device.
            cache_dir: a directory that stores each video's features between runs.
        """
        validate_names(settings, WRAPPER_ARGUMENTS, "FrameRepeatProcessor.wrap")
        scorer_config = config.build_scorer_config(settings, {})
        if isinstance(processor, FrameRepeatProcessor):
            defaults, position_limit = processor.settings, processor.max_position_embeddings
            scorer = processor.scorer if scorer is None else scorer
            scorer_config = processor.scorers.scorer_config.merge_config(scorer_config)
        else:
            model_name = getattr(getattr(processor, "tokenizer", None), "name_or_path", "")
            defaults = ProcessorConfig()
            position_limit = config.read_position_limit(model_name, {"local_files_only": True})
        processor_config = config.update_settings(defaults, settings)
        return _build_processor(processor, processor_config, scorer, scorer_config, position_limit)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | os.PathLike[str],
        *,
        scorer: ScorerLike | None = None,
        strategy: str | Strategy | None = None,
        num_frames: int | None = None,
        num_repeats: int | None = None,
        repeat_unit: str | None = None,
        num_candidates: int | None = None,
        min_gap: int | None = None,
        keyframes: bool | None = None,
        context_length: int | None = None,
        scorer_device: str | torch.device | None = None,
        scorer_dtype: str | torch.dtype | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        **kwargs: object,
    ) -> "FrameRepeatProcessor":
        """Load a model's processor, a saved `FrameRepeatProcessor`, or a scorer with its base model's processor.

        Args:
            pretrained_model_name_or_path: a Hub id or a directory.
            scorer, strategy, num_frames, num_repeats, repeat_unit, num_candidates, min_gap, keyframes,
                context_length, scorer_device, scorer_dtype: see `wrap`. They override stored settings.
            cache_dir: the directory for downloads, including the scorer's, and for each video's features.
            kwargs: for `AutoProcessor.from_pretrained`. `token` and `local_files_only` also apply to the scorer.
        """
        arguments = drop_none_values({name: value for name, value in locals().items() if name in WRAPPER_ARGUMENTS})
        name = os.path.expanduser(pretrained_model_name_or_path)
        hub_kwargs = drop_none_values({key: kwargs.pop(key, None) for key in HUB_ARGUMENTS} | {"cache_dir": cache_dir})
        revision_kwargs = {key: kwargs.pop(key) for key in ("revision", "subfolder") if key in kwargs}
        base_name, stored_settings, stored_scorer = load_settings(name, scorer is None, hub_kwargs | revision_kwargs)
        settings = config.update_settings(stored_settings, arguments)
        base_kwargs = hub_kwargs | (revision_kwargs if base_name == name else {})
        base_processor = AutoProcessor.from_pretrained(base_name, **kwargs, **base_kwargs)
        config.validate_loading_arguments(base_processor, list(kwargs))
        scorer = stored_scorer if scorer is None else scorer
        position_limit = config.read_position_limit(base_name, base_kwargs)
        scorer_config = config.build_scorer_config(arguments, hub_kwargs)
        return _build_processor(base_processor, settings, scorer, scorer_config, position_limit)

    @property
    def adapter(self) -> ModelAdapter:
        return get_model_adapter(self)

    @property
    def scorer(self) -> BaseScorer:
        return self.scorers.default_scorer

    @property
    def strategy(self) -> Strategy:
        return self.settings.resolve_strategy()

    @property
    def context_length(self) -> int:
        return self.settings.get_default_context_length(self.adapter)

    def plan(
        self, video: object, question: str, strategy: str | Strategy | None = None, **kwargs: Unpack[SamplingArguments]
    ) -> Plan:
        """Return the plan that a call would use for `video` and `question`.

        Args:
            video: any source that `read_video` accepts. All frames of a `Video` are kept.
            question: the user's text, including any options.
            strategy: overrides the processor's strategy.
            kwargs: the keys of a video part, such as `nframes` or `video_start`.
        """
        SamplingConfig.from_dict(kwargs)
        message = {"role": "user", "content": [{"video": video, **kwargs}, question]}
        return self.plan_messages([message], strategy)[0]

    def prepare(
        self, video: object, question: str, strategy: str | Strategy | None = None, **kwargs: Unpack[SamplingArguments]
    ) -> tuple[Video, Plan]:
        """Return the input frames and their plan. See `plan` for the arguments."""
        plan = self.plan(video, question, strategy, **kwargs)
        return plan.video, plan

    def plan_messages(
        self,
        messages: Conversation | Sequence[Conversation],
        strategy: str | Strategy | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> list[Plan]:
        """Return one plan for each video. `arguments` are those of a call, such as `fps` or `max_pixels`."""
        return self.create_planner(strategy).plan_conversations(parse_conversations(messages)[0], arguments or {})

    def create_planner(self, strategy: str | Strategy | None = None, as_images: bool = False) -> VideoPlanner:
        """Return the planner for one call. With `as_images`, it counts each frame's tokens as an image's."""
        adapter = get_model_adapter(self, as_images)
        return VideoPlanner(adapter, self.settings, self.scorers, self.settings.resolve_strategy(strategy))

    def __call__(
        self,
        *args: object,
        images: object = None,
        text: str | Sequence[str] | None = None,
        videos: object = None,
        strategy: str | Strategy | None = None,
        **kwargs: object,
    ) -> PlannedInputs:
        """Call the base processor with each video planned for its question. The result's `plans` has the plans.

        Args:
            args, images, kwargs: as in the base processor's call.
            text: rendered prompts, which contain each video's question.
            videos: as in the base processor's call, and also paths, bytes, `Video`s or `(frames, metadata)` pairs.
            strategy: overrides the processor's strategy.
        """
        _validate_call_arguments(kwargs, get_base_argument_names(self))
        arguments = bind_positional_arguments(self, args, {"images": images, "text": text, "videos": videos, **kwargs})
        video_inputs, planner = flatten_videos(arguments.pop("videos")), self.create_planner(strategy)
        if not video_inputs:
            return planner.build_inputs([], lambda _: unwrap_processor(self)(**remove_sampling_kwargs(arguments)))
        adapter = planner.adapter
        if arguments["images"] is not None and not adapter.supports_mixed_inputs:
            raise ValueError(f"{adapter.name} does not support both images and videos in one call.")
        if strategy is not None and any(vision_info.restore_plan(adapter, video, {}) for video in video_inputs):
            raise ValueError(f"videos were already planned by process_vision_info. Pass {strategy=} to that method.")
        prompts = [arguments["text"]] if isinstance(arguments["text"], str) else arguments["text"] or []
        batch = [adapter.parse_turns(prompt) for prompt in prompts]
        plans = planner.plan_turns(batch, video_inputs, kwargs, is_rendered=True)
        return planner.build_inputs(plans, lambda plans: process_prompts(self, prompts, plans, arguments))

    def apply_chat_template(
        self,
        conversation: Conversation | Sequence[Conversation],
        chat_template: str | None = None,
        *,
        strategy: str | Strategy | None = None,
        **kwargs: Any,
    ) -> Any:
        """Apply the chat template. With `tokenize=True`, plan each video according to the keys of its part.

        Args:
            conversation, chat_template, kwargs: as in the base processor's method.
            strategy: overrides the processor's strategy.
        """
        arguments = dict(kwargs.pop("processor_kwargs", None) or {})
        strategy = arguments.pop("strategy", strategy)
        base_names = get_base_argument_names(self)
        # A name that resembles none of WRAPPER_ARGUMENTS may be a template variable.
        similar_names = [name for name in kwargs if find_closest_match(name, WRAPPER_ARGUMENTS, 0.8)]
        _validate_call_arguments(similar_names, base_names)
        _validate_call_arguments(arguments, {*base_names, "images"})
        conversations, is_batch = parse_conversations(conversation)
        tokenizes, has_videos = kwargs.get("tokenize"), any(chat.video_parts for chat in conversations)
        if strategy is not None and not tokenizes:
            raise ValueError(
                f"{strategy=} requires tokenize=True. Otherwise, pass it to process_vision_info or __call__."
            )
        if tokenizes and has_videos and is_called_by_trl_tokenization():
            raise ValueError(
                "TRL's dataset preparation keeps the token ids and discards the video's pixels. Pass "
                "data_collator=DataCollatorForVideoChat(processor), and set remove_unused_columns=False and "
                "dataset_kwargs={'skip_prepare_dataset': True} in SFTConfig."
            )
        planner = self.create_planner(strategy)
        plans = planner.plan_conversations(conversations, kwargs | arguments) if tokenizes and has_videos else []
        video_cues = [] if plans else planner.select_prompt_cues(conversations, kwargs | arguments)

        def apply_template(plans: list[Plan], **overrides: object) -> Any:
            template_kwargs = {**kwargs, "chat_template": chat_template, **overrides}
            return process_conversations(self, conversations, is_batch, plans, arguments, template_kwargs, video_cues)

        if not tokenizes:
            return apply_template(plans)
        inputs = planner.build_inputs(plans, lambda plans: apply_template(plans, return_dict=True))
        return inputs if kwargs.get("return_dict") else inputs["input_ids"]

    def process_vision_info(
        self,
        conversations: Conversation | Sequence[Conversation],
        return_video_kwargs: bool = False,
        return_video_metadata: bool = False,
        image_patch_size: int = vision_info.DEFAULT_PATCH_SIZE,
        *,
        strategy: str | Strategy | None = None,
    ) -> vision_info.VisionInfo:
        """Load images and videos, with each video planned for its question. The following call reuses the plans.

        The other arguments and the result are those of `framerepeat_hf.process_vision_info`. Appended frames are not
        part of the result: the call inserts them.

        Args:
            image_patch_size: optional here, because the processor uses its model's patch size.
            strategy: overrides the processor's strategy.
        """
        patch_size = getattr(self.video_processor, "patch_size", image_patch_size)
        if image_patch_size not in (vision_info.DEFAULT_PATCH_SIZE, patch_size):
            raise ValueError(f"Expected image_patch_size={patch_size} for this model, got {image_patch_size}.")
        planner = self.create_planner(strategy)
        parsed_conversations, _ = parse_conversations(conversations)
        plans = planner.plan_conversations(parsed_conversations, {})
        videos = [vision_info.export_frames_with_plan(planner.adapter, plan) for plan in plans]
        images = vision_info.load_images(parsed_conversations, patch_size)
        return vision_info.build_vision_info(images, videos, return_video_kwargs, return_video_metadata)

    def to_dict(self) -> dict[str, object]:
        return unwrap_processor(self).to_dict()

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: object
    ) -> list[str]:
        """Save the scorer, the settings and the base processor, which `AutoProcessor` can still load.

        Args:
            save_directory: the output directory.
            push_to_hub: whether to also upload it to `repo_id`, which defaults to the directory's name.
            kwargs: arguments for `push_to_hub`.
        """
        # The settings are written first: without them, the other files would load with the default scorer.
        with write_directory_atomically(save_directory, first_name=SETTINGS_FILE) as staging:
            staged_files = unwrap_processor(self).save_pretrained(str(staging))
            save_settings(self.settings, self.scorers, staging)
        if push_to_hub:
            self.push_to_hub(kwargs.pop("repo_id", Path(save_directory).name), **kwargs)
        directory = os.path.expanduser(save_directory)
        return [os.path.join(directory, os.path.relpath(path, staging)) for path in staged_files]

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _instantiate_processor, (get_base_class(self), vars(self))


def _validate_call_arguments(names: Iterable[str], base_names: set[str]) -> None:
    for name in set(names) - base_names:
        if name in WRAPPER_ARGUMENTS:
            raise TypeError(
                f"{name} is an argument of from_pretrained and wrap, not of a call. Did you mean 'strategy', as in "
                "strategy='repeat:clip@k=4'?"
            )
    validate_names(names, {*base_names, "strategy"}, "The processor's call")


@cache
def _create_subclass(base_class: type) -> type[FrameRepeatProcessor]:
    # A subclass is required, because apply_chat_template and pipelines would bypass a delegating wrapper.
    return type(f"FrameRepeat{base_class.__name__}", (FrameRepeatProcessor, base_class), {"__module__": __name__})


def _instantiate_processor(base_class: type, attributes: dict[str, object]) -> FrameRepeatProcessor:
    processor = object.__new__(_create_subclass(base_class))
    processor.__dict__.update(attributes)
    return processor


def _build_processor(
    processor: ProcessorMixin,
    settings: ProcessorConfig,
    scorer: ScorerLike | None,
    scorer_config: ScorerConfig,
    position_limit: int | None,
) -> FrameRepeatProcessor:
    adapter = get_model_adapter(processor)  # Raises TypeError for an unsupported processor.
    if settings.resolve_strategy().uses_attention_bias:
        adapter.validate_exact_support("Emphasis")
    scorers = config.build_scorer_registry(settings, scorer, scorer_config)
    attributes = {"settings": settings, "scorers": scorers, "max_position_embeddings": position_limit}
    return _instantiate_processor(get_base_class(processor), vars(unwrap_processor(processor)) | attributes)


def ensure_frame_repeat_processor(processor: ProcessorMixin, strategy: str | None = None) -> FrameRepeatProcessor:
    """Return `processor` if it is already wrapped, else wrap it with `strategy`."""
    if isinstance(processor, FrameRepeatProcessor):
        return processor
    return FrameRepeatProcessor.wrap(processor, strategy=strategy)
