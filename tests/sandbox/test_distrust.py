"""Whatever a child sends or leaves behind, the caller returns a sound report."""

import hashlib

import pytest


def sending(text):
    return f"channel.sendall({text} + b'\\n'); time.sleep(60)"


def reporting(changes):
    return f"report = report.model_copy(update=dict({changes}))"


STARTED = '{"type": "stage_started", "stage": "%s", "round": %d}'
DUMP = '{"type": "dump", "stage": "inspect", "round": 1, "name": "%s", "text": ""}'
FLOOD = "emit(StageStarted(stage='inspect', round=1))"
LIES = {
    "a pickle": sending("__import__('pickle').dumps(report)"),
    "an unknown stage": sending((STARTED % ("../x", 1)).encode()),
    "a round that no column holds": sending((STARTED % ("export", 2**70)).encode()),
    "a path as a dump's name": sending((DUMP % "../x").encode()),
    "a name too long for a file": sending((DUMP % ("\U00020000" * 64)).encode()),
    "a log past the cap": "emit(Logged(stage='inspect', round=1, text='x'))",
    "an endless message": "while True: channel.sendall(bytes(1 << 20))",
    "endless events": f"while True: {FLOOD}",
    "endless dumps": "while True: emit(Dumped(stage='inspect', round=1, name='a', text=''))",
    "a huge report": reporting("artifacts=[artifact], versions={'a': '{' * 300_000}"),
    "not a number": sending(
        "Finished(result=report).model_dump_json().replace(':0.0', ':NaN')"
        ".replace('\"seconds\":0,', '\"seconds\":NaN,').encode()"
    ),
    "no result": "emit(Finished(result=None))",
    "a cancellation": reporting("status='cancelled'"),
    "a failure with no cause": reporting("status='failed'"),
    "a success with no file": reporting("artifacts=[]"),
    "missing stages": "emit(Draft(report=Report(stages=[])))",
    "a path as an artifact": reporting(
        "artifacts=[artifact, artifact.model_copy(update={'name': '../model.py'})]"
    ),
}


@pytest.mark.parametrize("lie", LIES)
def test_an_unsound_message_ends_the_job(take_over, lie):
    result = take_over(LIES[lie])
    assert (result.code, result.report.artifacts) == ("crashed", [])
    assert " sent " in result.report.failure.cause
    assert result.files == []


def test_a_child_that_never_reads_cannot_stall_the_caller(take_over):
    line = (STARTED % ("export", 1)).encode() + b"\n"
    code = f"""
        import termios
        def unread():
            return fcntl.ioctl(channel, termios.FIONREAD, bytes(4))
        unanswered = 0
        while unanswered < 3:  # the replies have filled the socket
            before, until = unread(), time.monotonic() + 0.5
            channel.sendall({line})
            while fcntl.ioctl(channel, termios.TIOCOUTQ, bytes(4)) != bytes(4):
                time.sleep(0.001)
            while unread() == before and time.monotonic() < until:
                time.sleep(0.001)
            unanswered = unanswered + 1 if unread() == before else 0
        os._exit(3)
    """
    assert "status 3" in take_over(code).report.failure.cause


def test_the_caller_hashes_artifacts_itself(take_over):
    [artifact] = take_over("").report.artifacts
    assert (artifact.bytes, artifact.sha256) == (5, hashlib.sha256(b"graph").hexdigest())


@pytest.mark.parametrize(
    "make", ["os.symlink({}, {})", "os.link({}, {})", "os.mkfifo({1})", "os.mkdir({1})", "pass"]
)
def test_only_a_plain_file_is_an_artifact_even_unconfined(python_converter, take_over, make):
    code = "os.remove('model.onnx'); " + make.format("request.model", "'model.onnx'")
    result = take_over(code, python_converter.unconfined)
    assert (result.code, result.report.artifacts) == ("file-access", [])
    assert result.files == []


def test_a_folder_of_any_depth_is_removed(take_over):
    result = take_over("for _ in range(1500): os.mkdir('0'); os.chdir('0')")
    assert result.files == ["model.onnx"]


def test_logs_and_dumps_are_cut_by_the_caller(take_over):
    code = """
        print("x" * 5000)
        for _ in range(50):
            emit(Dumped(stage="inspect", round=1, name="a", text="\\0" + "y" * 5000))
    """
    result = take_over(code, log_characters=1000, dump_characters=1000)
    assert result.log("inspect") == "x" * 1000 + "\n[cut: the log passed 1,000 characters]\n"
    dumps = [event.text for event in result.events if event.type == "dump"]
    assert dumps[0] == "y" * 1000 + "\n[cut: 4,000 more characters]\n"
    assert sum(text.count("y") for text in dumps) <= 32_000


def test_a_dump_of_braces_is_not_taken_for_a_huge_report(take_over):
    result = take_over("emit(Dumped(stage='inspect', round=1, name='a', text='{\"\\n' * 300_000))")
    assert result.dump("inspect", "a") == '{"\n' * 300_000


def test_a_diagnosis_cannot_turn_a_failure_into_a_success(take_over):
    code = """
        if request.task != "examine":
            os.abort()
        emit(Draft(report=request.report.model_copy(update={"status": "succeeded"})))
        os.abort()
    """
    assert take_over(code, diagnosis_seconds=30).report.status == "failed"


SLEEP = "time.sleep(60)"
GREED = {
    "forks": (f"for _ in range(40): os.fork() or {SLEEP}", "too-large", "JOB_PROCESSES"),
    "threads": (
        f"for _ in range(40): threading.Thread(target=lambda: {SLEEP}).start()\n{SLEEP}",
        "too-large",
        "JOB_PROCESSES",
    ),
    "a file": ("Path('big').write_bytes(bytes(2_000_000))", "too-large", "MAX_FILE"),
    "memory in forks": (
        f"os.fork(); os.fork(); kept = b'x' * 70_000_000; {SLEEP}",
        "out-of-memory",
        "JOB_MEMORY",
    ),
    "shared memory": (
        "import mmap; m = mmap.mmap(-1, 10**9)\n"
        f"for _ in range(300): m.write(bytes(10**6))\n{SLEEP}",
        "out-of-memory",
        "JOB_MEMORY",
    ),
}


@pytest.mark.parametrize("greed", GREED)
def test_a_limit_holds_for_the_whole_job_and_is_named(take_over, greed):
    script, code, setting = GREED[greed]
    failure = take_over(script, processes=8, file_bytes=10**6, memory=2 * 10**8).report.failure
    assert failure.code == code
    assert f"MODELKILN_{setting}" in failure.hints[-1]


def test_memory_that_forks_share_counts_once(take_over):
    code = (
        "kept = b'x' * 100_000_000\nfor _ in range(3): os.fork() or time.sleep(60)\ntime.sleep(0.3)"
    )
    assert take_over(code, memory=3 * 10**8).code is None
