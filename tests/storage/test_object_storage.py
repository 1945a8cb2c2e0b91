"""Runs and data on S3, against a SeaweedFS server that these tests start on loopback."""

import gzip
import json
import shutil
import socket
import subprocess
import time
import uuid

import numpy as np
import pytest
from botocore.exceptions import ClientError
from helpers import (
    THREE_EPOCHS,
    assert_same_trees,
    exported,
    finish,
    free_port,
    losses,
    small_config,
    small_flags,
    small_job,
    spawn,
    wait_until,
)
from s3fs.errors import translate_boto_error
from storage import leases
from storage.remote_runs import remote_losses

import meshloom as ml
from meshloom.rundir import checkpoints, lock
from meshloom.storage import checked, conditional
from meshloom.storage import paths as locations
from meshloom.storage.paths import locate

pytestmark = pytest.mark.system


class Server:
    def __init__(self, folder):
        self.folder = folder
        self.grpc = {}
        self.ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}

    def start(self):
        flags = [f"-{name}.port={port}" for name, port in self.ports.items()]
        flags += [f"-{name}.port.grpc={self.grpc.setdefault(name, free_port())}" for name in self.ports]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
        flags += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=200"]
        with (self.folder / "log").open("a") as log:
            command = ["weed", "server", "-s3", f"-dir={self.folder}", *flags]
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        wait_until(self.listens, timeout=90)
        bucket = locate("s3://bucket")
        bucket.fs.makedirs("bucket", exist_ok=True)
        # A new server holds an early write for many seconds, which is longer than a lease lasts here.
        for _ in range(4):
            (bucket / "warm-up").write_bytes(b"x")
            time.sleep(0.3)

    def listens(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.ports["s3"])) == 0

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's weed on the PATH")
    server = Server(tmp_path_factory.mktemp("weed"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.ports['s3']}")
        patch.setenv("AWS_ACCESS_KEY_ID", "test-key")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(lock, "RENEW_SECONDS", 0.3)
        patch.setattr(lock, "LEASE_SECONDS", 2)
        try:
            server.start()
            yield server
        finally:
            server.stop()


@pytest.fixture
def bucket(server):
    return locate(f"s3://bucket/{uuid.uuid4().hex}")


@pytest.mark.exhaustive
def test_data_prepared_on_s3_reads_like_local_data(corpus, bucket, cli, monkeypatch):
    monkeypatch.setattr(checked, "PAGE", 100)
    (bucket / "text/a.txt.gz").write_bytes(gzip.compress(corpus.text.read_bytes()))
    (bucket / "vocab.txt").write_bytes(corpus.vocab.read_bytes())
    assert (
        cli(
            "data",
            "prepare",
            bucket / "text/*.gz",
            "--tokenizer",
            bucket / "vocab.txt",
            "--out",
            bucket / "store",
        )[0]
        == 0
    )
    expected = small_job(corpus).batches[5].arrays
    for data in ("text", "store"):
        job = small_job(corpus, {"data.paths": str(bucket / data)})
        assert_same_trees(job.batches[5].arrays, expected)
    assert json.loads(cli("data", "count", bucket / "store", "--json")[1])["records"] == 40
    assert cli("data", "count", bucket / "missing")[0] == 2


def test_a_run_on_s3_resumes_goes_back_and_starts_another(corpus, unbroken, bucket, tmp_path):
    config = small_config(corpus, THREE_EPOCHS | {"checkpoint.every": 2, "out": str(bucket)})
    ml.run(config, stop_after=5)
    ml.resume(f"{bucket}@4")
    assert remote_losses(bucket) == losses(unbroken).tolist()
    assert exported(bucket) == exported(unbroken)
    assert checkpoints.Checkpoints(bucket / "checkpoints").steps() == [4, 6, 7]
    assert bucket.fs.du(str(bucket / "checkpoints/2")) == 0

    frozen = small_config(corpus, {"init": str(bucket), "optimizer.lr": 0, "train.steps": 1, "out": tmp_path})
    assert exported(ml.run(frozen).out) == exported(unbroken)


@pytest.mark.exhaustive
def test_two_processes_need_nothing_in_common_but_the_bucket(corpus, unbroken, bucket):
    flags = small_flags(corpus, THREE_EPOCHS | {"execution.mesh": "fsdp=2"})
    status, output = finish(
        spawn("launch", "-n", 2, "--", "train", *flags, "--out", bucket, "--stop-after", 3)
    )
    assert status == 0, output
    ml.resume(str(bucket), set={"execution.devices": 1})
    np.testing.assert_allclose(remote_losses(bucket), losses(unbroken), rtol=1e-4)


def test_a_lease_keeps_a_second_run_out_until_its_holder_dies(bucket):
    leases.check_a_second_run_is_kept_out_until_the_first_dies(bucket)


def test_of_runs_that_start_together_exactly_one_has_the_lease(bucket, caplog):
    leases.check_one_of_several_takes_it_and_one_takes_it_over(bucket)
    leases.check_a_late_renewal_does_not_undo_a_takeover(bucket)
    assert "ignores conditional writes" not in caplog.text


def test_a_lease_whose_write_was_retried_is_still_taken(bucket, monkeypatch):
    def twice(*arguments, version):
        conditional.put_if(*arguments, version=version)
        return conditional.put_if(*arguments, version=version)

    monkeypatch.setattr(lock, "put_if", twice)
    lease = lock.Lease(bucket)
    assert lock.is_held(bucket)
    lease.release()


def test_a_server_that_rejects_conditions_gives_a_lease_with_a_notice(bucket, monkeypatch, caplog):
    def pipe_file(path, content, **condition):
        if condition:
            raise translate_boto_error(ClientError({"Error": {"Code": "NotImplemented"}}, "PutObject"))
        original(path, content)

    original = bucket.fs.pipe_file
    monkeypatch.setattr(bucket.fs, "pipe_file", pipe_file)
    lease = lock.Lease(bucket)
    assert (lock.is_held(bucket), "ignores conditional writes" in caplog.text) == (True, True)
    lease.release()


@pytest.mark.exhaustive
def test_a_server_that_stops_in_mid_save_fails_the_run_and_loses_nothing(
    corpus, unbroken, server, bucket, cli, monkeypatch
):
    def upload(file, path):
        if "/checkpoints/4/model.pooler" in str(path):
            server.stop()
        locations.upload(file, path)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "upload", upload)
        status, _, err = cli(
            "train", *small_flags(corpus, THREE_EPOCHS), "--out", bucket, "--checkpoint-every", 2
        )
    assert (status, "Saving step 4" in err) == (1, True), err
    server.start()
    status, _, err = cli("resume", bucket)
    assert (status, "Resuming from step 2." in err) == (0, True), err
    assert remote_losses(bucket) == losses(unbroken).tolist()
    assert exported(bucket) == exported(unbroken)
