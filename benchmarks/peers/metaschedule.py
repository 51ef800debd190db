"""Tune an ONNX file with MetaSchedule through Relax, compile it, and time it against ONNX Runtime.

It runs on the TVM that tenset installs. The search space, the cost model, the task scheduler and
the runner are stock. What differs from the defaults is there to give it more for a short search:

- Convolutions are NHWC, and constant weights may be repacked. The packing is folded at compile
  time, which `compile_relax` does not do.
- The first round samples without evolution. The scheduler reads no result until every task has had
  a batch, so evolution would run under a model that predicts at random.
- That round takes half of the trials. At the default of 64 a batch, 200 trials reach four tasks.
- Later rounds evolve 96 programs for 2 generations, not 512 for 4: a ninth of the work.
- Builders stay alive, and do not import the tensor intrinsics, which building does not need. The
  stock ones import them for each batch, and can time out doing so.
- Trials run on all the threads, not on half of the CPUs.

The clock starts after task extraction and the import of the intrinsics, and stops at the last
trial.
"""

import math
import statistics

import onnx
import tvm
import tvm_ffi
from protocol import Result, batch_size, duel, parse_arguments
from tvm import relax
from tvm.ir.utils import derived_object
from tvm.relax.backend.cpu_generic import pipeline as cpu_pipeline
from tvm.relax.frontend.onnx import from_onnx
from tvm.s_tir import meta_schedule as ms
from tvm.support.popen_pool import PopenPoolExecutor, StatusKind


def build_candidate(job):
    module, target = job
    module = tvm.s_tir.transform.RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)
    return ms.builder.local_builder.default_export(tvm.driver.build(module, target=target))


@derived_object
class WarmBuilder(ms.builder.PyBuilder):
    def __init__(self, workers):
        # TVM's workers leak memory, so they are replaced now and then.
        self.pool = PopenPoolExecutor(workers, timeout=30, maximum_process_uses=64)

    def build(self, build_inputs):
        jobs = [(each.mod, each.target) for each in build_inputs]
        return [
            ms.builder.BuilderResult(outcome.value, None)
            if outcome.status == StatusKind.COMPLETE
            else ms.builder.BuilderResult(None, f"{outcome.status.name}: {outcome.value}")
            for outcome in self.pool.map_with_error_catching(build_candidate, jobs)
        ]


@derived_object
class SampleThenEvolve(ms.search_strategy.PySearchStrategy):
    """TVM's random sampling for a task's first batch, and its evolution for the others."""

    def __init__(self):
        self.sampling = ms.search_strategy.ReplayTrace()
        self.evolution = ms.search_strategy.EvolutionarySearch(
            population_size=96, genetic_num_iters=2
        )
        self.current, self.measured = self.sampling, set()

    def _initialize_with_tune_context(self, context):
        self.sampling._initialize_with_tune_context(context)
        self.evolution._initialize_with_tune_context(context)

    def pre_tuning(self, *settings):
        self.sampling.pre_tuning(*settings)
        self.evolution.pre_tuning(*settings)

    def post_tuning(self):
        self.sampling.post_tuning()
        self.evolution.post_tuning()

    def generate_measure_candidates(self):
        # The evolution does not know what the sampling measured, and may propose it again.
        while (candidates := self.current.generate_measure_candidates()) is not None:
            by_hash = {tvm_ffi.structural_hash(each.sch.mod): each for each in candidates}
            fresh = [each for key, each in by_hash.items() if key not in self.measured]
            self.measured.update(by_hash)
            self.current = self.evolution
            if fresh:
                return fresh
        return None

    def notify_runner_results(self, measure_candidates, results):
        self.evolution.notify_runner_results(measure_candidates, results)

    def clone(self):
        return SampleThenEvolve()


@derived_object
class RecordBatch(ms.measure_callback.PyMeasureCallback):
    def __init__(self, result):
        self.result = result

    def apply(self, task_scheduler, task_id, measure_candidates, builder_results, runner_results):
        seconds = [
            statistics.median(map(float, each.run_secs)) for each in runner_results if each.run_secs
        ]
        self.result.add_batch(task_id, len(runner_results), min(seconds, default=math.inf))


def import_network(path, target):
    passes = [
        relax.transform.FoldBatchnormToConv2D(),
        relax.transform.DecomposeOpsForInference(),
        relax.transform.ConvertLayout({"relax.nn.conv2d": ["NHWC", "HWIO"]}),
        *cpu_pipeline.legalize_passes(target),
        relax.transform.DeadCodeElimination(),
        relax.transform.AttachAttrLayoutFreeBuffers(),
    ]
    with target, tvm.transform.PassContext(opt_level=3):
        return tvm.transform.Sequential(passes)(from_onnx(onnx.load(path)))


def search(tasks, arguments):
    batch, folder = batch_size(arguments.trials, len(tasks)), str(arguments.folder)
    contexts, weights = ms.relax_integration.extracted_tasks_to_tune_contexts(
        tasks, folder, strategy=SampleThenEvolve(), num_threads=arguments.threads
    )
    result = Result(arguments.folder, weights)
    database = ms.tune_tasks(
        tasks=contexts,
        task_weights=weights,
        work_dir=folder,
        max_trials_global=arguments.trials,
        num_trials_per_iter=batch,
        builder=WarmBuilder(arguments.threads),
        cost_model=ms.cost_model.XGBModel(num_warmup_samples=0, num_tuning_cores=arguments.threads),
        measure_callbacks=[RecordBatch(result), *ms.MeasureCallback.create("default")],
    )
    return result, database


def compile_network(module, target, database):
    with target, database, tvm.transform.PassContext(opt_level=3):
        passes = [
            relax.transform.MetaScheduleApplyDatabase(enable_warning=True),
            relax.transform.SplitLayoutRewritePreproc(),
            relax.transform.FoldConstant(),
            relax.transform.DeadCodeElimination(),
            *cpu_pipeline.dataflow_lower_passes(target),
            *cpu_pipeline.finalize_passes(target),
        ]
        executable = relax.build(module, target, relax_pipeline=tvm.transform.Sequential(passes))
    network = relax.VirtualMachine(executable, tvm.cpu())["main"]

    def run(inputs):
        outputs = network(*map(tvm.runtime.tensor, inputs.values()))
        return [each.numpy() for each in ([outputs] if hasattr(outputs, "numpy") else outputs)]

    return run


def main():
    arguments = parse_arguments(__doc__)
    cpu = tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": arguments.threads})
    module = import_network(arguments.model, target)
    tasks = ms.relax_integration.extract_tasks(module, target)
    print(f"{len(tasks)} tasks for {target}", flush=True)
    result, database = search(tasks, arguments)
    duel(arguments, result, compile_network(module, target, database))


if __name__ == "__main__":
    main()
