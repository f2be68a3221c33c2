from duplex.cli import app

app(prog_name="duplex")
