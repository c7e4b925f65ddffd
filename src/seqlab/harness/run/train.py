"""Train one run. `fit_and_test` has the wiring of Lightning, and `train` calls it on each rank."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from seqlab.data.base import Data
from seqlab.errors import SeqlabError
from seqlab.fast.blocks import wrap_blocks
from seqlab.harness.run import distributed
from seqlab.harness.run.code_record import SourceRecorder
from seqlab.harness.run.directory import RunDirectory, read_metrics_rows
from seqlab.harness.run.experiment import Experiment
from seqlab.harness.run.plugins import build_plugins, create_task_wandb_callbacks
from seqlab.harness.run.pretrained import describe_pretrained_weights
from seqlab.harness.run.progress import ProgressDisplay
from seqlab.harness.run.records import Record
from seqlab.harness.run.resolution import ResolvedExperiment
from seqlab.harness.run.results import build_result, count_parameters, run_test
from seqlab.harness.run.resume import ActiveRun, StalePolicy, open_run, restore_callbacks
from seqlab.harness.run.wandb_logger import RunLogger
from seqlab.harness.trainer.callbacks import BestCheckpointSelector, StopAtUpdateBoundary, WeightAverage
from seqlab.harness.trainer.checkpoints import ResumeCheckpoint, SafeCheckpointIO, save_best_checkpoint
from seqlab.harness.trainer.records import MetricsFileWriter, TrainingDiagnostics
from seqlab.harness.trainer.settings import suppress_lightning_messages
from seqlab.harness.trainer.signals import SignalInterrupt
from seqlab.tasks.base import Scores, Task
from seqlab.training.metrics import DivergenceError, TrainingMetrics
from seqlab.training.schedule import UNLIMITED_STEPS, TimeLimit
from seqlab.utils.config import Config
from seqlab.utils.console import collect_notes, console, report_note
from seqlab.utils.hardware import enable_onednn_matmul, is_out_of_gpu_memory


def fit_and_test(
    run: ActiveRun, user_callbacks: list[Callback], user_loggers: list[Logger], notes: list[str], test: bool
) -> None:
    """Fit `run` from its last checkpoint, test the weights that validation selected if `test`, and write the result.

    `notes` is the list of the run's `collect_notes` context.
    """
    experiment = run.experiment
    trainer_settings = experiment.trainer_settings
    directory = run.directory

    # The DataModule and the LightningModule
    data = experiment.data
    task = experiment.build_task()
    task.start_from_data(data)
    pretrained_record = experiment.load_pretrained_weights(task)
    wrap_blocks(
        task, compile=trainer_settings.compile, activation_checkpointing=trainer_settings.activation_checkpointing
    )
    if run.original is not None:
        task.muon_trains_3d_weights = _read_muon_trains_3d_weights(run.original, task)

    # The logger and the callbacks
    logger = RunLogger(experiment.requested.wandb, directory.path, run.id)
    metrics_writer = MetricsFileWriter(directory.metrics_path, logger, read_metrics_rows)
    diagnostics = TrainingDiagnostics(notes)
    source_recorder = SourceRecorder(experiment.requested, directory)
    training_metrics = TrainingMetrics(trainer_settings.log_layer_norms, stops_on_divergence=True)
    monitor = str(trainer_settings.monitor)
    selector = BestCheckpointSelector(monitor, task.lower_is_better(monitor), trainer_settings.patience)
    # The order matters: MetricsFileWriter comes before ResumeCheckpoint, ValidationScheduler before `user_callbacks`,
    # StopAtUpdateBoundary after those, and BestCheckpointSelector before WeightAverage restores the weights.
    callbacks: list[Callback] = [metrics_writer, diagnostics, source_recorder]
    # Without checkpoints, nothing can resume a debugging run, load it or start from it.
    if not trainer_settings.debugging_settings:
        callbacks.append(
            ResumeCheckpoint(
                directory.last_checkpoint_path,
                directory.best_checkpoint_path,
                trainer_settings.save_minutes,
                training_metrics,
                selector,
                user_callbacks,
            )
        )
    if not trainer_settings.fast_dev_run:
        callbacks.append(trainer_settings.build_interval_callback())
    callbacks += user_callbacks
    if trainer_settings.max_time:
        callbacks.append(TimeLimit(trainer_settings.max_time))  # type: ignore[arg-type]
    callbacks += [StopAtUpdateBoundary(), training_metrics, selector]
    if trainer_settings.average_decay is not None:
        callbacks.append(WeightAverage(trainer_settings.average_decay))
    has_user_progress_bar = any(isinstance(callback, ProgressBar) for callback in user_callbacks)
    if trainer_settings.enable_progress_bar and distributed.is_global_zero() and not has_user_progress_bar:
        callbacks.append(ProgressDisplay(data.unit))
    callbacks += create_task_wandb_callbacks(task, logger)

    # The Trainer
    checkpoint_io = SafeCheckpointIO(lambda path: directory.pop_resume_checkpoint())
    trainer = trainer_settings.build_trainer(callbacks, [logger, *user_loggers], checkpoint_io)
    steps, is_fitted = restore_callbacks(run, task, [metrics_writer, training_metrics, selector, diagnostics])

    def start_logging() -> None:
        _print_summary(run, task, trainer.max_steps, pretrained_record)
        earlier_rows = metrics_writer.truncate_rows(steps)
        if not trainer_settings.fast_dev_run:
            logger.start_run(directory.path.name, _get_job_type(experiment, test), experiment.config, earlier_rows)

    def write_result() -> None:
        result = build_result(
            experiment,
            task,
            steps=steps,
            max_steps=trainer.max_steps,
            has_diverged=has_diverged,
            best_validation=selector.best,
            test_scores=test_scores,
            training_metrics=training_metrics,
            diagnostics=diagnostics,
            pretrained_record=pretrained_record,
        )
        if selector.best is not None and not trainer_settings.debugging_settings:
            save_best_checkpoint(selector.best, task, directory.best_checkpoint_path)
        directory.write_result(result)
        logger.log_result(result, metrics_writer.samples, [directory.best_checkpoint_path, directory.config_path])

    # Fit and test
    distributed.run_on_rank_zero(start_logging)
    test_scores = None
    has_diverged = False
    try:
        try:
            if not is_fitted:
                _fit(trainer, task, run, logger)
                steps = trainer.global_step
            if test and trainer_settings.debugging_settings:  # This only shows that the code runs.
                trainer.test(task, datamodule=data, verbose=False)
            elif test:
                test_scores = _test_best_weights(trainer, task, data, selector, directory)
        except DivergenceError as divergence:
            console.print(f"Diverged: {divergence}. Try a lower optim.lr or a longer optim.warmup.")
            has_diverged = True
            steps = divergence.step
        source_recorder.update_record()
        distributed.run_on_rank_zero(write_result)
    finally:
        logger.finish_run(succeeded=directory.result_path.exists())


def _fit(trainer: Trainer, task: Task, run: ActiveRun, logger: RunLogger) -> None:
    """Call `trainer.fit`. A model without gradient updates is solved in closed form and validated instead."""
    experiment = run.experiment
    data = experiment.data
    if not task.is_trainable:
        task.fit_closed_form(data)
        trainer.validate(task, datamodule=data, verbose=False)
        return
    checkpoint_path = run.directory.last_checkpoint_path if run.is_resumed else None
    tokens_per_batch = data.lengths("train").sum() / data.batches_per_epoch()
    width = getattr(experiment.requested.model, "width", 0)
    try:
        with enable_onednn_matmul(experiment.trainer_settings.accelerator, tokens_per_batch, width):
            trainer.fit(task, datamodule=data, ckpt_path=checkpoint_path)
    except SignalInterrupt:
        # A launcher terminates all ranks once one has exited, so none may exit before rank 0 has closed its files.
        distributed.run_on_rank_zero(lambda: logger.finish_run(succeeded=False))
        raise


def _test_best_weights(
    trainer: Trainer, task: Task, data: Data, selector: BestCheckpointSelector, directory: RunDirectory
) -> Scores:
    """Load the weights that `selector` kept into `task`, test them, and write the predictions."""
    if selector.best is None:
        raise SeqlabError(f"No validation gave a finite {selector.monitor}, so there is nothing to test.")
    task.load_state_dict(selector.best["state_dict"])
    scores = run_test(trainer, task, data)
    if distributed.is_global_zero():
        data.write_predictions("test", scores.predictions, directory.predictions)
        directory.write_item_statistics(scores.item_statistics)
    return scores


def _read_muon_trains_3d_weights(original: RunDirectory, task: Task) -> bool:
    """Return whether Muon trained the 3-D weights of the run `original`. It is read only if `task` has such weights."""
    if original.last_checkpoint_path.exists() and any(parameter.ndim == 3 for parameter in task.parameters()):
        return bool(original.read_checkpoint(original.last_checkpoint_path).get("muon_trains_stacks", False))
    return True


def _get_job_type(experiment: ResolvedExperiment, test: bool) -> str:
    if experiment.trainer_settings.debugging_settings:
        return "debug"
    return "train" if test else "tune"


def _print_summary(run: ActiveRun, task: Task, max_steps: int, pretrained_record: Record | None) -> None:
    """Print the data, the model and the length of `run`, and report the notes about the runs that it reads."""
    experiment = run.experiment
    trainer_settings = experiment.trainer_settings
    if not task.is_trainable:
        length = "no updates"
    elif max_steps == UNLIMITED_STEPS:
        length = "until trainer.max_time"
    else:
        batch_count = max_steps * trainer_settings.world_size * trainer_settings.accumulate_grad_batches
        length = f"{max_steps:,} updates ({batch_count / experiment.data.batches_per_epoch():.1f} epochs)"
    processes = f"{trainer_settings.world_size} {trainer_settings.accelerator} process(es)"
    console.print(experiment.describe_data())
    console.print(f"model   {experiment.config['chosen']['model']}, {count_parameters(task):,} parameters")
    console.print(f"run     {run.directory.path}: {length}, {trainer_settings.precision} on {processes}")
    if pretrained_record:
        console.print(describe_pretrained_weights(pretrained_record))
        changes = [change for change in pretrained_record["other_settings"] if "dropout" not in change]
        if changes:
            report_note(f"The weights of init were trained with other model settings: {', '.join(changes)}.")
    for note in experiment.get_input_run_notes():
        report_note(note)


def train(
    config: Config,
    stale_policy: StalePolicy = "refuse",
    *,
    test: bool = True,
    cli_overrides: Sequence[str] | None = None,
    original: RunDirectory | None = None,
    is_extension: bool = False,
) -> RunDirectory:
    """Start or resume the run that `config` describes, in one process for each rank, and return its directory.

    Without `test`, the test split is never scored. `cli_overrides` are the overrides behind `config`, each of which
    must have an effect. `original` is a stored run whose columns and split this run keeps. With `is_extension`, this
    run also continues from the last checkpoint of `original`.
    """
    experiment = Experiment(config)
    trainer_settings = experiment.trainer_settings
    train_rank = partial(_train_rank, config, stale_policy, test, cli_overrides, original, is_extension)
    needs_launcher = (
        trainer_settings.world_size > 1 or trainer_settings.strategy == "ddp"
    ) and not distributed.is_externally_launched()
    if needs_launcher and experiment.get_notebook_source():
        raise SeqlabError("Several ranks need your classes in a file. Put it in a directory, and give code=DIR.")
    try:
        return distributed.launch_ranks(train_rank, trainer_settings) if needs_launcher else train_rank()
    except SignalInterrupt as stopped:
        console.print(
            f"Stopped. The same command resumes from the last checkpoint in {experiment.get_run_directory()}."
        )
        stopped.exit_process()


def _train_rank(
    config: Config,
    stale_policy: StalePolicy,
    test: bool,
    cli_overrides: Sequence[str] | None,
    original: RunDirectory | None,
    is_extension: bool,
) -> RunDirectory:
    """Do one rank's part of `train`. All arguments can be pickled, so that a launcher can send them to the rank."""
    experiment = Experiment(config)
    if original is not None:
        experiment = experiment.with_reader_settings(original.read_reader_settings(experiment.data))
    with (
        distributed.init_process_group(experiment.trainer_settings),
        ExitStack() as exit_stack,
        suppress_lightning_messages(),
        _convert_errors(experiment),
        collect_notes() as notes,
    ):
        directory = RunDirectory(experiment.get_run_directory())
        # The plugins are built first, so that an error in one leaves no directory behind.
        loggers = build_plugins("loggers", experiment.config, experiment.code_directory, directory.path)
        exit_stack.enter_context(experiment.recording.activate())  # After the loggers, which cannot change the result.
        callbacks = build_plugins("callbacks", experiment.config, experiment.code_directory, directory.path)
        run = open_run(experiment, directory, exit_stack, stale_policy, cli_overrides, original, is_extension)
        if run is not None:
            fit_and_test(run, callbacks, loggers, notes, test)
        return directory


@contextmanager
def _convert_errors(experiment: Experiment) -> Iterator[None]:
    """Raise Lightning's configuration errors and out-of-memory errors as `SeqlabError`, with a remedy."""
    try:
        yield
    except MisconfigurationException as error:
        raise SeqlabError(f"Lightning rejects the settings: {error}") from error
    except (RuntimeError, MemoryError) as error:
        if not (is_out_of_gpu_memory(error) or isinstance(error, MemoryError) or "can't allocate memory" in str(error)):
            raise
        name = experiment.data.batch_size_field
        raise SeqlabError(
            f"Out of memory. Lower data.{name} (now {experiment.config['data'][name]:,}) and raise "
            "trainer.accumulate_grad_batches by the same factor, or set trainer.activation_checkpointing=true.\n"
            "If the model itself does not fit, lower model.width or model.layers."
        ) from error
