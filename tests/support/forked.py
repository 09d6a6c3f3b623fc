"""Runs the `surefill` command in a fork of a preloaded process, which saves a second of imports."""

import multiprocessing
import os
import sys
import threading
from contextlib import contextmanager

_context = multiprocessing.get_context("forkserver")
_preloaded = []


def preload_modules(*modules):
    """Import `modules` in the fork server. Call it during collection: it has no effect after a fork."""
    _preloaded.extend(modules)
    _context.set_forkserver_preload(_preloaded)


preload_modules("pytest", "surefill.cli", "surefill_executor.service", "surefill_matcher.service", __name__)


class ForkedProcess(_context.Process):
    """A process with the subset of `Popen`'s interface that tests use."""

    @property
    def returncode(self):
        return self.exitcode

    def poll(self):
        return self.exitcode

    def send_signal(self, signal_number):
        if self.exitcode is None:
            os.kill(self.pid, signal_number)


@contextmanager
def fork_command(arguments, *, cwd, env, log_file, error_file=None, input_file=os.devnull):
    """Yield the process. It is killed at the end of the block, or when the test process dies."""
    process = ForkedProcess(
        target=_run_command, args=(arguments, cwd, env, input_file, log_file, error_file or log_file)
    )
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def _run_command(arguments, cwd, env, input_file, log_file, error_file):
    from surefill.cli import main

    os.setpgid(0, 0)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    with open(input_file) as stdin, open(log_file, "ab") as log, open(error_file, "ab") as errors:
        os.dup2(stdin.fileno(), sys.stdin.fileno())
        os.dup2(log.fileno(), 1)
        os.dup2(errors.fileno(), 2)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    sys.argv = ["surefill", *arguments]
    main()


def _exit_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)
