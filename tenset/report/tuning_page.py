"""The page about one tuning log."""

from collections import Counter
from xml.etree.ElementTree import Element

from tenset.errors import ProgramError
from tenset.program.nest import loop_nest
from tenset.records.record import ERROR_NAMES
from tenset.records.task_file import simulation_note
from tenset.records.tuning_log import Trial, TuningLog
from tenset.report.charts import Plot, bar, linear_axis, positive_axis, score_plot
from tenset.report.markup import Content, document, note, section, table, tag
from tenset.report.quantized import quantized_sections
from tenset.report.summary import (
    TaskSummary,
    latency_history,
    ordered_pairs,
    succeeded,
    summarize_tasks,
    with_estimates,
)
from tenset.report.wording import counted, duration, number

OPEN_NESTS = 3  # those of the slowest tasks; the others unfold on a click


def tuning_page(log: TuningLog) -> bytes:
    task_file, summaries = log.task_file, with_estimates(summarize_tasks(log), log)
    peak_gflops = task_file.peak_gflops
    return document(
        f"{task_file.network}: tuning report",
        tag("h1", task_file.network),
        note(tag("code", str(task_file.target)), f" on {counted(task_file.cores, 'thread')}"),
        *_sizes(task_file.sizes),
        _headlines(log, summaries, peak_gflops),
        *_warnings(log, summaries),
        *quantized_sections(task_file),
        tag(
            "div",
            section("Latency against trials", *_history(log)),
            section("Predicted against measured", *_predictions(summaries)),
            class_="pair",
        ),
        section("Time and GFLOPS by task", *_task_table(summaries, peak_gflops, log)),
        section("Winners' loop nests", *_winners(summaries)),
    )


def _sizes(sizes: tuple[str, ...]) -> list[Element]:
    if not sizes:
        return []
    ranges, *samples = sizes
    lines = [("Open sizes: ", ranges), *(("Tuned for ", each) for each in samples)]
    return [
        *(note(words, tag("code", text)) for words, text in lines if text),
        note("Its tasks are of several sizes or paths, so their sum is not the latency of a run."),
    ]


def _sum_name(log: TuningLog) -> str:
    if log.task_file.is_simulated:
        return "Simulated sum of tasks" if log.task_file.sizes else "Simulated latency"
    return "Sum of tasks" if log.task_file.sizes else "Estimated latency"


def _headlines(log: TuningLog, summaries: list[TaskSummary], peak_gflops: float) -> Element:
    seconds = sum(each.network_seconds for each in summaries)
    gflops = sum(each.gflops * each.network_seconds for each in summaries) / (seconds or 1)
    measured = sum(bool(each.winner) for each in summaries)
    of_peak = "the machine's peak is not recorded"
    if peak_gflops and seconds:
        of_peak = f"{gflops / peak_gflops:.0%} of the peak of {number(peak_gflops)}"
    elif peak_gflops:
        of_peak = f"the peak is {number(peak_gflops)}"
    scope = "the sum over all tasks" if measured == len(summaries) else "of the measured tasks only"
    spent = duration(sum(trial.seconds for trial in log.trials))
    cards = (
        (_sum_name(log), duration(seconds) if seconds else "–", scope),
        ("GFLOPS", number(gflops) if seconds else "–", of_peak),
        ("Tasks", f"{len(summaries):,}", f"{measured:,} with a measured winner"),
        ("Trials", f"{len(log.trials):,}", f"{spent} to build and measure"),
    )
    return tag(
        "div",
        *(tag("div", note(name), tag("b", value), note(more)) for name, value, more in cards),
        class_="cards",
    )


def _cause(trial: Trial) -> str:
    name = ERROR_NAMES.get(trial.error, f"error {trial.error}").replace("_", " ")
    return name if trial.error else "no time recorded"


def _causes(trials: list[Trial]) -> str:
    causes = Counter(_cause(trial) for trial in trials if not succeeded(trial))
    return ", ".join(f"{cause} ({amount:,})" for cause, amount in causes.most_common())


def _warnings(log: TuningLog, summaries: list[TaskSummary]) -> list[Element]:
    sentences = [f"{simulation_note(log.task_file.cores)}."] * log.task_file.is_simulated
    if missing := sum(not each.winner for each in summaries):
        sentences.append(f"The estimate leaves out {counted(missing, 'task')} with no success.")
    if failed := sum(not succeeded(trial) for trial in log.trials):
        sentences.append(f"{counted(failed, 'trial')} failed: {_causes(log.trials)}.")
    return [tag("p", " ".join(sentences), class_="warning")] if sentences else []


def _history(log: TuningLog) -> list[Element]:
    history, complete_at = latency_history(log)
    if not history or history[-1] <= 0:
        return [note("No trial has succeeded.")]
    milliseconds = [1e3 * seconds for seconds in history]
    plot = Plot(
        linear_axis("trials", 0, len(history), least_step=1),
        positive_axis(f"{_sum_name(log).lower()} (ms)", milliseconds[-1], milliseconds[0]),
    )

    def staircase(first: int, last: int) -> list[tuple[float, float]]:
        corners: list[tuple[float, float]] = [(first, milliseconds[first - 1])]
        for ordinal, value in enumerate(milliseconds[first:last], first + 1):
            if value != corners[-1][1]:
                corners += [(ordinal, corners[-1][1]), (ordinal, value)]
        return [*corners, (last, corners[-1][1])]

    chart = plot.draw(
        plot.line(staircase(1, complete_at), "curve partial"),
        plot.line(staircase(complete_at, len(history)), "curve"),
        plot.dot(len(history), milliseconds[-1], 4, "good", duration(history[-1])),
    )
    text = f"Each task's fastest trial so far, times its calls: from {duration(history[0])} to "
    text += f"{duration(history[-1])}. "
    if complete_at > 1:
        text += f"Dashed until trial {complete_at:,}: tasks not yet reached count with their first "
        text += "measurement."
    return [chart, note(text)]


def _predictions(summaries: list[TaskSummary]) -> list[Element]:
    points = []
    for summary in summaries:
        fastest = min((trial.latency_seconds for trial in summary.trials), default=0)
        for trial in summary.trials:
            if trial.predicted is not None:
                speed = fastest / trial.latency_seconds if succeeded(trial) else 0
                outcome = duration(trial.latency_seconds) if speed else _cause(trial)
                points.append((trial.predicted, speed, f"{summary.task.name}: {outcome}"))
    if not points:
        return [note("The log holds no predictions.")]
    scores = [score for score, _, _ in points]
    plot, diagonal = score_plot("the cost model's score", min(scores), max(scores))
    radius, opacity = (3.5, 0.65) if len(points) < 600 else (2, 0.35)
    dots = (plot.dot(x, y, radius, "good" if y else "failed", hint) for x, y, hint in points)
    chart = plot.draw(tag("g", *dots, fill_opacity=opacity), diagonal)
    text = "A dot is a trial; a perfect model would put all on the diagonal. "
    if not all(speed for _, speed, _ in points):
        text += "Failed trials are red. "
    right, pairs = ordered_pairs(summaries)
    if pairs:
        text += (
            f"The model put {right / pairs:.0%} of {counted(pairs, 'pair')} of one task's trials "
        )
        text += "in the right order."
    return [chart, note(text)]


def _task_table(summaries: list[TaskSummary], peak_gflops: float, log: TuningLog) -> list[Element]:
    total = sum(each.network_seconds for each in summaries) or 1
    longest = max((each.network_seconds for each in summaries), default=0) or 1
    full_gflops = max([peak_gflops, *(each.gflops for each in summaries)]) or 1
    rows = []
    for each in summaries:
        row: list[Content] = [each.task.name, f"{each.task.calls:,}"]
        if each.winner:
            row[0] = tag("a", each.task.name, href=f"#task-{each.position}")
            row += [
                duration(each.winner.latency_seconds),
                f"{each.network_seconds / total:.1%}",
                bar(each.network_seconds / longest, "good"),
                number(each.gflops),
                bar(each.gflops / full_gflops, "speed", peak_gflops / full_gflops),
                f"{x.peak_seconds / each.winner.latency_seconds:.0%}"
                if (x := each.estimate)
                else "",
                x.bound if x else "",
            ]
        else:
            reason = f"all failed: {_causes(each.trials)}" if each.trials else "no trials"
            row.append(tag("td", reason, colspan="7", class_="missing"))
        failed = sum(not succeeded(trial) for trial in each.trials)
        spent = duration(sum(trial.seconds for trial in each.trials))
        rows.append([*row, f"{len(each.trials):,}", f"{failed:,}" if failed else "", spent])
    titles: tuple[str, ...] = (
        "Calls",
        "Latency",
        "Share",
        "",
        "GFLOPS",
        "",
        "Of roofline",
        "Bound by",
    )
    titles += ("Trials", "Failed", "Trial time")
    text = f"Latency is of one call, and share is of the network's {_sum_name(log).lower()}. "
    text += "The roofline and the bound are estimated from the CPU's table, and not measured. "
    if peak_gflops:
        text += f"The line marks the machine's peak as measured, {number(peak_gflops)} GFLOPS. "
    if 0 < peak_gflops < full_gflops:
        text += "GFLOPS count the direct computation, so a variant that does less can pass it. "
        text += "So can any task, if the machine was busy while its peak was measured."
    return [note(text), table(["Task", *titles], rows)]


def _winners(summaries: list[TaskSummary]) -> list[Element]:
    folds: list[Element] = []
    for each in summaries:
        if not each.winner:
            continue
        variant, steps = each.winner.program
        try:
            loops = str(loop_nest(each.task.variants[variant], steps))
        except ProgramError as error:
            loops = f"Its steps do not fit the task: {error}"
        facts = f"{variant}, {duration(each.winner.latency_seconds)}, {number(each.gflops)} GFLOPS"
        title = tag("summary", each.task.name, " ", tag("span", facts, class_="note"))
        # A link to something inside a closed fold opens it.
        fold = tag("details", title, tag("pre", loops, id=f"task-{each.position}"))
        if len(folds) < OPEN_NESTS:
            fold.set("open", "")
        folds.append(fold)
    return folds or [note("No task has a measured winner.")]
