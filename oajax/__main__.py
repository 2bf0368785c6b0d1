from oajax._cli import main

main()
