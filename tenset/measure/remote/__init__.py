"""Running kernels and networks elsewhere: on TVM's RPC servers, or under an emulator."""
