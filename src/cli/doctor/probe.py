"""Counts the ranks of the doctor's job, the way a trainer would find them. It must run on old Pythons too."""

import ctypes
import os
import socket
import sys
import time

PATIENCE = 120


def count_by_rendezvous() -> int:
    address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    nodes = int(os.environ["TAOD_NODES"])
    socket.setdefaulttimeout(PATIENCE)
    if os.environ["TAOD_NODE_RANK"] == "0":
        server = socket.socket()
        server.bind(("", address[1]))
        server.listen(nodes)
        others = [server.accept()[0] for _ in range(nodes - 1)]
        for other in others:
            other.sendall(str(len(others) + 1).encode())
        return len(others) + 1
    deadline = time.monotonic() + PATIENCE
    while True:
        try:
            return int(socket.create_connection(address).recv(16))
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def count_by_mpi() -> int:
    try:
        mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
    except OSError:
        sys.exit(0)
    handles = ("ompi_mpi_int", "ompi_mpi_op_sum", "ompi_mpi_comm_world")
    one, total = ctypes.c_int(1), ctypes.c_int(0)
    mpi.MPI_Init(None, None)
    arguments = [ctypes.byref(ctypes.c_char.in_dll(mpi, name)) for name in handles]
    mpi.MPI_Allreduce(ctypes.byref(one), ctypes.byref(total), 1, *arguments)
    mpi.MPI_Finalize()
    return total.value


sys.stdout.write(f"doctor: world {count_by_mpi() if sys.argv[1] == 'mpi' else count_by_rendezvous()}\n")
