import os
import signal
import socket
import threading

import pytest

from pannier.devices import workers
from pannier.devices.machine import Machine
from pannier.planner.plan import MIB
from tests.support.command import pannier
from tests.support.workers import Worker


@pytest.fixture(scope="module")
def worker():
    with Worker("300MiB") as running:
        yield running


def test_worker_reports_its_capacity_and_has_no_room_while_leased(worker):
    machine = Machine([worker.address], None)

    free, leased = machine.probe()[-2], machine.probe({worker.address})[-2]

    assert (free.id, free.free_bytes, free.total_bytes) == (worker.address, 300 * MIB, 300 * MIB)
    assert (leased.free_bytes, leased.total_bytes, leased.problem) == (0, 300 * MIB, "")


def test_stopped_worker_has_no_room_until_it_answers_again(worker):
    worker.process.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, worker.process.pid, os.WSTOPPED)
        (stopped,) = workers.probe(worker.address, deadline_s=0.2)
    finally:
        worker.process.send_signal(signal.SIGCONT)

    assert stopped.free_bytes == 0 and "did not answer" in stopped.problem
    assert workers.probe(worker.address)[0].free_bytes == 300 * MIB


def test_another_service_or_a_closed_port_is_no_worker():
    def answer():
        with server.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        threading.Thread(target=answer).start()
        assert "not a worker" in workers.probe(address)[0].problem
    assert "cannot be reached" in workers.probe(address)[0].problem


def test_worker_refuses_an_open_address_and_names_what_is_wrong_with_others(worker):
    def refusal(*options):
        return pannier(os.environ, "worker", "--listen", *options, status=1).stderr

    assert "SSH tunnel" in refusal("0.0.0.0:0")
    assert "already in use" in refusal(worker.address)
    assert "a port" in refusal("127.0.0.1")
    assert "--memory is 0" in refusal("127.0.0.1:0", "--memory", "0")


def test_worker_ends_quietly_on_ctrl_c():
    with Worker("1MiB") as running:
        running.process.send_signal(signal.SIGINT)

        assert running.process.wait(30) == 130 and "Traceback" not in running.log()
