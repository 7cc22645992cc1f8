"""The programs that use the server and the command line: SDKs, agents, a browser and a terminal."""
