from siamfast_server.workers.worker import main

main()
