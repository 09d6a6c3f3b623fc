from surefill.cli import main

main()
