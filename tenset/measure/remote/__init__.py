"""The agent, which runs kernels and networks on an RPC server or under an emulator."""
