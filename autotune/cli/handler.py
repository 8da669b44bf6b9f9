"""The one place where errors and signals become messages and exit codes."""

import signal
import sys
from typing import NoReturn, get_args

from autotune.cli.commands import app, append_step_summary, console
from autotune.core.errors import UsageError
from autotune.core.record import CommandName, Record, refusal_record
from autotune.report.summary import print_refusal


class _Stopped(BaseException):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def _stop(signal_number: int, frame: object) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):  # ignore more, so that the clean-up finishes
        signal.signal(number, signal.SIG_IGN)
    raise _Stopped(signal_number)


def _run(arguments: list[str], command: list[str] | None) -> int:
    try:
        return int(app(arguments, prog_name="dltune", standalone_mode=False, obj=command) or 0)
    except Exception as error:
        if not hasattr(error, "format_message"):  # which Typer's errors have in every version
            raise
        names = [info.callback.__name__ for info in app.registered_commands if info.callback]
        subcommand = [word for word in arguments[:1] if word in names]
        remedy = f"See `{' '.join(['dltune', *subcommand])} --help`."
        raise UsageError(error.format_message(), remedy) from None


def main() -> NoReturn:
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments, command = sys.argv[1:end], sys.argv[end + 1 :] or None
    name: CommandName = next((n for n in get_args(CommandName) if [n] == arguments[:1]), "profile")
    for number in (signal.SIGINT, signal.SIGTERM):
        # The command of a real run inherits what the shell has set to be ignored.
        if name != "run" or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        sys.exit(_run(arguments, command))
    except UsageError as error:
        print_refusal(console(stderr=True), error)
        record, status = refusal_record(name, error), 2
        if name == "check":
            append_step_summary(record)
    except _Stopped as stopped:
        console(stderr=True).print("Stopped.")
        record = Record(command=name, status="inconclusive", notes=["Stopped."])
        status = 128 + stopped.signal_number
    if "--json" in arguments:
        sys.stdout.write(record.to_json())
    sys.exit(status)
