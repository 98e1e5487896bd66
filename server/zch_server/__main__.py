from zch_server.main import main

main(prog_name="zch-server")
