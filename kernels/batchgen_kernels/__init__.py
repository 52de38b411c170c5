"""The operations that the engine runs on a device. There are three back ends, which use the same file names.

    reference/   plain torch; it is written to be read, and the other two are tested against it
    gpu/         Triton
    cpu/         Numba and oneDNN

`interface.Kernels` says what each operation does. Importing one back end never imports another's compiler.
"""
