"""Reading runs' logs, and making figures and tables of them. It loads neither torch nor MPI."""
