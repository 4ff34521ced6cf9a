"""One rank of `meshwright train`: open, resume, step, export."""

import sys
from collections.abc import Callable

import transformers

import meshwright as mw
from meshwright.comm import Transport
from meshwright.engine import Engine
from meshwright.errors import UnsupportedError
from meshwright.train.events import AlreadyFinished, Event, Finished, Started
from meshwright.train.inputs import Inputs, open_inputs
from meshwright.train.output import Output
from meshwright.train.progress import Progress
from meshwright.train.resuming import Earlier, on_first_rank
from meshwright.train.saver import Saver
from meshwright.train.settings import TrainSettings
from meshwright.train.signals import on_stop_signals
from meshwright.train.steps import pipeline_notes, take_step

Report = Callable[[Event], None]

# Ranks wait this long for one that is tokenising or downloading. A dead rank is noticed at once.
_TIMEOUT_SECONDS = 3600


def train(settings: TrainSettings, report: Report) -> None:
    """Run this rank's part of the job. Only rank 0 calls `report`."""
    world = mw.launch(seed=settings.seed, timeout=_TIMEOUT_SECONDS)
    host = mw.ProcessGroupMesh(world.size).host_transport(0)
    transformers.logging.set_verbosity_error()
    if not (world.rank == 0 and sys.stderr.isatty()):
        transformers.logging.disable_progress_bar()
    with Output(settings.output_folder) as output:
        on_first_rank(host, output, lambda: settings.check(world.size))
        on_first_rank(host, output, output.open)
        inputs = open_inputs(settings, host)
        transformers.logging.disable_progress_bar()
        _run(settings, inputs, output, host, report if world.rank == 0 else lambda event: None)
    host.barrier()


def _run(
    settings: TrainSettings, inputs: Inputs, output: Output, host: Transport, report: Report
) -> None:
    earlier = Earlier(output, host, Progress.at_start(settings, **inputs.digests))
    if finished := earlier.finished():
        report(AlreadyFinished(output.model, finished.step))
        return

    parameters = inputs.model.num_parameters()
    optimizer = mw.HybridAdam(inputs.model.parameters(), lr=settings.lr, weight_decay=0.0)
    engine = mw.initialize(inputs.model, optimizer, settings.strategy)
    resumed = earlier.resume(engine)
    progress, saver = resumed.progress, Saver(engine, host, output, settings)
    started = Started(
        parameters=parameters,
        data_tokens=inputs.tokens,
        epochs=settings.steps * settings.batch_size / inputs.stream.rows_per_epoch,
        ranks=host.size,
        device=engine.device.type,
        precision=engine.precision,
        steps_done=progress.step,
        checkpoint=resumed.checkpoint,
        notes=resumed.notes + pipeline_notes(settings, engine.dp_size),
    )
    with on_stop_signals(saver.stop.receive):
        host.barrier()  # from the report on, every rank must outlive a signal
        report(started)
        while progress.step < settings.steps:
            metrics = take_step(engine, inputs.stream, progress.state, settings)
            if host.rank == 0:
                output.metrics.append(metrics)
            report(metrics)
            _refuse_fruitless_run(progress, settings)
            saver.after_step(progress)
        _export(engine, inputs, output, host, progress)
        report(Finished(output.model, progress.state))


def _refuse_fruitless_run(progress: Progress, settings: TrainSettings) -> None:
    if progress.state.skipped_steps == settings.steps:
        raise UnsupportedError(
            f"All {settings.steps} steps were skipped, because their gradients were not finite, so "
            "no model is saved. In fp16, use a smaller initial_scale, or bf16 or fp32."
        )


def _export(
    engine: Engine, inputs: Inputs, output: Output, host: Transport, progress: Progress
) -> None:
    def publish() -> None:
        assert inputs.tokenizer is not None
        inputs.tokenizer.save_pretrained(output.next_model)
        output.metrics.make_durable()
        output.publish_model(progress.to_json())

    engine.save_pretrained(output.next_model)
    on_first_rank(host, output, publish)
