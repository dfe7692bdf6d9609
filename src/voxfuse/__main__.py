from voxfuse.cli import app

app(prog_name="voxfuse")
