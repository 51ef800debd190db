"""The one place that imports tenset/templates/, which is all of AutoTVM, and only when asked."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tenset.records.scan import OtherFormat
    from tenset.tuning.options import Options
    from tenset.tuning.strategy import Strategy


def strategy_for(options: "Options") -> "type[Strategy]":
    """Templates come in by their flags, or with a log that they may have written."""
    if options.tuner or options.load_log or options.continue_tuning or options.eval_only:
        from tenset.templates.strategy import TemplateStrategy

        return TemplateStrategy
    from tenset.tuning.strategy import Strategy

    return Strategy


def other_format() -> "OtherFormat":
    from tenset.templates.config_log import FORMAT

    return FORMAT
