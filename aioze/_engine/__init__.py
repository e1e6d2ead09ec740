"""The Python face of the native dispatcher: steps, routes and staging. It knows no command."""
