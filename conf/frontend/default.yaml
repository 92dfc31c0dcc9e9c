# The defaults of FrontendOptions.
{}
