import json
import pickle
import socket

import hvtrain
from hvtrain.control.line import admit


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
