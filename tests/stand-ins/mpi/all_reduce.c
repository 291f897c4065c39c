/* Stands in for a Horovod training: every rank adds its number, counted from 1, to one sum. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size, sum;
    char host[256];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int own = rank + 1;
    MPI_Allreduce(&own, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    gethostname(host, sizeof host);
    printf("rank %d of %d on %s with GPUs %s: sum %d\n", rank, size, host, getenv("CUDA_VISIBLE_DEVICES"), sum);
    if (rank == 0 && argc > 1 && chdir(argv[1]) == 0) {
        FILE *status = fopen("status.json", "a");
        fputs("{\"status\": \"SUCCESS\", \"message\": \"Training finished successfully.\"}\n", status);
        fclose(status);
    }
    return MPI_Finalize();
}
