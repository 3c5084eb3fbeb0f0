from fuzz.runner import main

main()
