import json
import pickle
import socket
from contextlib import ExitStack

import hvtrain
from hvtrain.control.line import Connection, Line, admit


def test_one_host_listens_on_loopback_and_admits_only_its_own_ranks():
    listener, host, port = hvtrain.init().mesh.open_meeting_point()
    assert listener.getsockname() == (host, port) == ("127.0.0.1", port)
    listener.listen(16)
    strangers = [["wrong", 1], ["secret", 7], ["sécret", 1], "secret"]
    greetings = [json.dumps(greeting).encode() + b"\n" for greeting in strangers]
    greetings += [pickle.dumps(["secret", 1]) + b"\n", b"x" * 1000, b"", b'["secret", 1]\n']
    clients = [socket.create_connection((host, port)) for _ in greetings]
    for client, greeting in zip(clients, greetings, strict=True):
        client.sendall(greeting)
    with listener:
        lines = admit(listener, "secret", {1}, seconds=30)
    assert list(lines) == [1]
    assert lines[1].socket.getpeername() == clients[-1].getsockname()
    for connection in (*clients, lines[1].socket):
        connection.close()


def test_the_line_keeps_each_topics_newest_message_and_tells_of_a_death():
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        dialled = stack.enter_context(socket.create_connection(listener.getsockname()))
        accepted = stack.enter_context(listener.accept()[0])
        bell, _ = map(stack.enter_context, socket.socketpair())
        first, second = Line({1: Connection(accepted)}, bell), Line({0: Connection(dialled)}, bell)
        listing = {"file": "x" * 10**5}  # more than one read
        second.send("listing", listing)
        for step in (1, 2):
            second.send("heartbeat", step)
        dialled.close()
        assert any(first.receive(1) for _ in range(60))
        assert first.connections[1].closed
        assert first.take("heartbeat") == {1: 2}
        assert first.take("listing") == {1: listing}
        assert first.take("listing") == {}
