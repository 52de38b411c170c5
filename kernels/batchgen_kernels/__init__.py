"""The operations that the engine runs on a device, three times over under the same file names.

    reference/   plain torch, written to be read: the other two are tested against it
    gpu/         Triton
    cpu/         Numba and oneDNN

`interface.Kernels` says what each operation does. Importing one set never imports another's compiler.
"""
